/* Preloaded into spurd: each process that it starts for a job waits until later_spur.py has confined it. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* The child is still root here. What is then mounted for it stays out of spurd's sight. */
static void take_own_mounts(void)
{
	if (unshare(CLONE_NEWNS))
		_exit(99);
}

__attribute__((constructor)) static void start(void)
{
	unsetenv("LD_PRELOAD");
	pthread_atfork(NULL, NULL, take_own_mounts);
}

int execvp(const char *file, char *const argv[])
{
	const char *job = getenv("SPUR_JOB_ID"), *gpus = getenv("SPUR_JOB_GPUS");

	if (job) {
		struct sockaddr_un address = {AF_UNIX, "/run/rig/confine.sock"};
		int link = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
		char host[64], done;

		if (gethostname(host, sizeof host) || connect(link, (struct sockaddr *)&address, sizeof address) ||
		    dprintf(link, "%s %s %s\n", host, job, gpus ? gpus : "") < 0 || read(link, &done, 1) != 1)
			_exit(99);
	}
	return execvpe(file, argv, environ);
}
