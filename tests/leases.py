"""The kernel keeps whoever opens a file waiting while another holds a lease on it, as an NFS server does."""

# Its arguments are the file, and for how many seconds it keeps the first comer waiting.
HOLDER = """\
import fcntl, signal, sys, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGIO])
file = open(sys.argv[1])
fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
print("held", flush=True)
signal.sigwait([signal.SIGIO])
time.sleep(float(sys.argv[2]))
"""
