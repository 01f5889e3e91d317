#!/bin/bash
# The job compiles an MPI program and starts it with srun, whose ranks find each other through PMI-2.
# needs: mpich
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1

set -eo pipefail
cc -x c -o sum -I"$MPICH/include" - -L"$MPICH/lib" -Wl,-rpath,"$MPICH/lib" -lmpi <<'EOF'
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	int rank, size, sum;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	MPI_Allreduce(&size, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	printf("rank %d of %d has the sum %d\n", rank, size, sum);
	MPI_Finalize();
	return system("gpus");
}
EOF
export MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp
srun --mpi=pmi2 ./sum | sort
rm sum
