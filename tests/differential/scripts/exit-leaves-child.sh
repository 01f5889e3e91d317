#!/bin/bash
# The script ends while a monitor that it started is still running.
# sites: confined unconfined spur
#SBATCH --gres=gpu:1
#SBATCH --nodelist=node1

sh -c 'echo "the monitor runs"; touch monitor.started; exec sleep 600' &
await monitor.started
echo "the work is done"
