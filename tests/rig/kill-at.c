/* LD_PRELOAD: counts the control files that a whole run puts in place, across its processes, and
 * kills the process that wrote number KILL_AT. Each write adds its name to the file KILL_LOG. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LINE = 200 };

static int counted(const char *symbol, const char *from, const char *to)
{
	int (*real)(const char *, const char *) = dlsym(RTLD_NEXT, symbol);
	int result = real(from, to), log;
	char line[LINE + 1];

	if (result || !strstr(to, ".json") || !getenv("KILL_LOG") ||
	    (log = open(getenv("KILL_LOG"), O_WRONLY | O_APPEND | O_CREAT, 0666)) < 0)
		return result;
	snprintf(line, sizeof line, "%-*.*s\n", LINE - 1, LINE - 1, to);
	if (write(log, line, LINE) == LINE && lseek(log, 0, SEEK_CUR) / LINE == atoi(getenv("KILL_AT")))
		kill(getpid(), SIGKILL);
	close(log);
	return 0;
}

int rename(const char *from, const char *to) { return counted("rename", from, to); }
int link(const char *from, const char *to) { return counted("link", from, to); }
