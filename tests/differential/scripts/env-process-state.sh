#!/bin/bash
# The script and a task report their umask, limits, descriptors, input and signal masks.
# sites: confined unconfined spur
# before: umask 027
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

cat >report <<'EOF'
umask
ulimit -S -c -n -s
echo "descriptors: $(ls /proc/self/fd | xargs)"
echo "input: $(stat -L -c %F /dev/stdin) of $(wc -c) bytes"
grep -E '^Sig(Ign|Blk)' /proc/self/status
yes | head -n 1
echo "a writer to a closed pipe ends with ${PIPESTATUS[0]}"
EOF
. ./report
umask 077
ulimit -S -n 512
srun bash report
