/* Stands in for pyxis, as a real plugin of Slurm: with --container-image=FOLDER, a batch script or
 * task runs in that root file system. It keeps /dev, /sys, /proc, its directory and its own script. */
#define _GNU_SOURCE
#include <errno.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include <slurm/spank.h>

SPANK_PLUGIN(pyxis, 1)

#define ROOT "/run/rig/pyxis"

static char *image;

static int take_image(int value, const char *argument, int remote)
{
	image = strdup(argument);
	return 0;
}

struct spank_option options[] = {
	{"container-image", "FOLDER", "The root file system to run in.", 1, 0, take_image},
	{"container-mounts", "LIST", "Accepted and ignored.", 1, 1, NULL},
};

int slurm_spank_init(spank_t spank, int count, char **arguments)
{
	return spank_option_register(spank, &options[0]) || spank_option_register(spank, &options[1]);
}

static int bring(const char *folder)
{
	char target[PATH_MAX];

	snprintf(target, sizeof target, ROOT "%s/", folder);
	for (char *slash = target + 1; (slash = strchr(slash, '/')); *slash++ = '/') {
		*slash = '\0';
		mkdir(target, 0755);
	}
	return mount(folder, target, NULL, MS_BIND | MS_REC, NULL);
}

static int enter(const char *program)
{
	char here[PATH_MAX], layers[PATH_MAX], *script = strstr(program, "/slurm_script");

	snprintf(layers, sizeof layers, "lowerdir=%s,upperdir=" ROOT "/upper,workdir=" ROOT "/work", image);
	mkdir(ROOT, 0755);
	return unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_SLAVE | MS_REC, NULL) ||
	       mount("tmpfs", ROOT, "tmpfs", 0, NULL) || mkdir(ROOT "/upper", 0755) || mkdir(ROOT "/work", 0755) ||
	       mount("overlay", ROOT, "overlay", 0, layers) || !getcwd(here, sizeof here) ||
	       bring("/dev") || bring("/sys") || bring("/proc") || bring(here) ||
	       (script && bring(strndup(program, script - program))) || chroot(ROOT) || chdir(here);
}

int slurm_spank_task_init_privileged(spank_t spank, int count, char **arguments)
{
	char **argv, folder[PATH_MAX];
	int argc;

	if (!image)
		return 0;
	spank_get_item(spank, S_JOB_ARGV, &argc, &argv);
	if (spank_getenv(spank, "PWD", folder, sizeof folder) || chdir(folder) || enter(argv[0])) {
		slurm_error("pyxis: cannot enter %s: %s", image, strerror(errno));
		return -1;
	}
	return 0;
}
