"""Steps, images and ranks, whose parties meet only in the state directory: here through the kernel's NFS."""

import pytest

from tests.rig import topologies
from tests.rig.cluster import GPU_FLAGS, STUBBORN, seen

FIRST_GPUS = topologies.render_nodes("shuffled", "pci")


def alloc(site, flags):
    """Returns the start of a script whose steps go there."""
    return f"export AICRUN_IN={site.sh(f'aicrun alloc {flags}').strip()};"


@pytest.mark.parametrize("site", ["vers=4.2", "vers=3"], indirect=True)
def test_steps_share_a_container_and_each_has_its_own_output_code_and_files(site):
    within = alloc(site, "--gpus 2")
    site.sh(f"{within} aicrun step -- docker run -d --name server {GPU_FLAGS} rig/rocm sleep 900")
    script = "cat; docker exec server hsa-agents; echo report >a.xml; exit 3"
    done = site.run(f"{within} echo input | aicrun step --collect '*.xml' -- sh -c '{script}'")
    assert done.returncode == 3 and done.stdout.startswith("input\n"), done.stderr
    assert seen(done.stdout) == sorted(FIRST_GPUS[:2])
    assert site.sh("cat aicrun-results/a.xml") == "report\n"
    site.sh(f"{within} aicrun cleanup --run $AICRUN_IN")
    site.assert_nothing_left()


def test_a_step_in_an_image_is_75_when_its_allocation_is_cancelled(site):
    within = alloc(site, "--gpus 1 --in-image rig/rocm")
    step = site.spawn(f"{within} aicrun step -- {STUBBORN}")
    step.await_output("started\n")
    site.sh(f"scancel {site.jobs()[0]}")
    assert step.wait() == 75 and "somebody cancelled the job" in step.output, step.output
    site.assert_nothing_left()


def test_a_rank_in_an_image_writes_as_the_user_and_its_failure_is_named(site):
    script = "hsa-agents; touch made; exit 3"
    done = site.run(f"aicrun submit -N1 --gpus-per-node 2 --per-node --in-image rig/rocm -- sh -c '{script}'")
    assert done.returncode == 3 and "rank 0 on node1" in done.stderr, done.stderr
    assert seen(done.stdout.replace("node1: ", "")) == sorted(FIRST_GPUS[:2])
    assert site.sh("ls >/dev/null; stat -c %U made") == "ci\n"
    site.assert_nothing_left()


@pytest.mark.parametrize("site", ["vers=4.2", "vers=3"], indirect=True)
def test_a_mirrored_folder_follows_both_sides_and_what_a_squashed_root_has_written(site):
    site.sh("mkdir -p app/open; chmod 777 app/open; echo 1 >app/edited; touch app/removed app/dropped")
    within = alloc(site, "--gpus 1 --sync app")
    site.sh(f"{within} aicrun step -- sh -c 'test ! -e new && cat edited'")  # the node's cache now knows both
    site.sh("echo 2 >app/edited; echo new >app/new; rm app/removed")
    container = "docker run --rm -v $PWD/open:/open rig/busybox touch /open/roots"
    script = f"cat edited new; ls removed; echo 3 >edited; rm dropped; {container}; exit 3"
    done = site.run(f"{within} aicrun step -- sh -c '{script}'")
    assert (done.returncode, done.stdout) == (3, "2\nnew\n"), done.stderr
    assert site.sh("cd app; cat edited; find . -type f | sort").split() == ["3", "./edited", "./new", "./open/roots"]
    site.sh(f"{within} aicrun cleanup --run $AICRUN_IN")
    site.assert_nothing_left()


def test_a_step_in_an_image_finds_a_file_that_the_step_before_has_looked_for_in_vain(site):
    site.sh("mkdir app")
    within = alloc(site, "--gpus 1 --sync app --in-image rig/rocm")
    site.sh(f"{within} aicrun step -- sh -c 'test ! -e new && touch $HOME/model'; echo new >app/new")
    assert site.sh(f"{within} aicrun step -- cat new") == "new\n"
    site.sh(f"{within} aicrun cleanup --run $AICRUN_IN")
    site.assert_nothing_left()
    assert site.sh("find state/kept -name model | wc -l") == "1\n"
