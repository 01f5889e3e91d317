"""Start the MPI of the given prefix without a launcher, as `import mpi4py.MPI` does."""

import ctypes
import sys

mpi = ctypes.CDLL(f"{sys.argv[1]}/lib/libmpi.so", ctypes.RTLD_GLOBAL)
mpi.MPI_Init(None, None)
is_open_mpi = hasattr(mpi, "ompi_mpi_comm_world")
world = mpi.ompi_mpi_comm_world if is_open_mpi else 0x44000000
rank, size = ctypes.c_int(), ctypes.c_int()
mpi.MPI_Comm_rank(world, ctypes.byref(rank))
mpi.MPI_Comm_size(world, ctypes.byref(size))
print(f"rank {rank.value} of {size.value}")
mpi.MPI_Finalize()
