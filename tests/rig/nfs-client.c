/* nfs-client FOLDER MOUNTPOINT: one host's view of a folder that several share.
 *
 * It has the two habits of Linux's NFS client that hide another host's work:
 *   - A name that was missing stays missing for a minute, unless its folder is opened.
 *   - What is appended to a file stays on this host until the file is closed or looked at here.
 * The real client also forgets misses when it changes the folder itself, and writes back after 30 s.
 * This one does neither, so that no test passes by luck. Like the usual server, it takes root for nobody.
 */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 31
#include <dirent.h>
#include <errno.h>
#include <fuse.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/fsuid.h>
#include <time.h>
#include <unistd.h>

enum { REMEMBER_SECONDS = 60, MAX_HELD = 1 << 20, MAX_FILES = 4096, NOBODY = 65534 };

static struct miss { struct miss *next; time_t expires; char path[]; } *misses;
static struct { char *data; size_t size; ino_t inode; } held[MAX_FILES]; /* by descriptor */
static int last_held;

static int result(long status) { return status < 0 ? -errno : (int)status; }

/* The name in the shared folder, which from now on is accessed with the caller's rights. */
static const char *real(const char *path) {
    struct fuse_context *caller = fuse_get_context();
    setfsgid(caller->gid ? caller->gid : NOBODY);
    setfsuid(caller->uid ? caller->uid : NOBODY);
    return path[1] ? path + 1 : ".";
}

static int is_in(const char *path, const char *folder) {
    size_t length = folder[1] ? strlen(folder) : 0;
    return !strncmp(path, folder, length) && strrchr(path, '/') == path + length;
}

static int is_same(const char *path, const char *other) { return !strcmp(path, other); }

static void forget(int (*matches)(const char *, const char *), const char *path) {
    for (struct miss **at = &misses, *miss; (miss = *at);) {
        if (miss->expires > time(NULL) && !matches(miss->path, path)) {
            at = &miss->next;
            continue;
        }
        *at = miss->next;
        free(miss);
    }
}

static int is_remembered(const char *path) {
    for (struct miss *miss = misses; miss; miss = miss->next)
        if (is_same(miss->path, path) && miss->expires > time(NULL)) return 1;
    return 0;
}

static void remember(const char *path) {
    struct miss *miss = malloc(sizeof *miss + strlen(path) + 1);
    *miss = (struct miss){misses, time(NULL) + REMEMBER_SECONDS};
    strcpy(miss->path, path);
    misses = miss;
}

static int write_back(int file) {
    int status = held[file].size ? result(write(file, held[file].data, held[file].size)) : 0;
    free(held[file].data);
    held[file].data = NULL;
    held[file].size = 0;
    return status < 0 ? status : 0;
}

/* After a call that makes a name. Even if another host was quicker, the name is now known. */
static int made(const char *path, int status) {
    status = result(status);
    forget(is_same, path);
    return status;
}

static int on_getattr(const char *path, struct stat *status, struct fuse_file_info *info) {
    if (info) return result(fstat(info->fh, status));
    if (is_remembered(path)) return -ENOENT;
    int error = result(lstat(real(path), status));
    if (error == -ENOENT) remember(path);
    for (int file = 0; !error && file <= last_held; file++)
        if (held[file].size && held[file].inode == status->st_ino && !write_back(file)) fstat(file, status);
    return error;
}

static int on_opendir(const char *path, struct fuse_file_info *info) {
    forget(is_in, path);
    return result(faccessat(AT_FDCWD, real(path), R_OK, AT_EACCESS));
}

static int on_readdir(const char *path, void *list, fuse_fill_dir_t add, off_t at, struct fuse_file_info *info,
                      enum fuse_readdir_flags flags) {
    DIR *folder = opendir(real(path));
    if (!folder) return -errno;
    for (struct dirent *entry; (entry = readdir(folder));) add(list, entry->d_name, NULL, 0, 0);
    return closedir(folder);
}

static int opened(int file, struct fuse_file_info *info) {
    struct stat status;
    if (file < 0) return file;
    if (file >= MAX_FILES || fstat(file, &status)) return close(file), -EMFILE;
    held[file].inode = status.st_ino;
    info->fh = file;
    return 0;
}

static int on_open(const char *path, struct fuse_file_info *info) {
    return opened(result(open(real(path), info->flags)), info);
}

static int on_create(const char *path, mode_t mode, struct fuse_file_info *info) {
    return opened(made(path, open(real(path), info->flags, mode)), info);
}

static int on_read(const char *path, char *data, size_t size, off_t at, struct fuse_file_info *info) {
    return result(pread(info->fh, data, size, at));
}

static int on_write(const char *path, const char *data, size_t size, off_t at, struct fuse_file_info *info) {
    int file = info->fh;
    if (!(info->flags & O_APPEND)) return result(pwrite(file, data, size, at));
    held[file].data = realloc(held[file].data, held[file].size + size);
    memcpy(held[file].data + held[file].size, data, size);
    held[file].size += size;
    if (file > last_held) last_held = file;
    int error = held[file].size > MAX_HELD ? write_back(file) : 0;
    return error ? error : (int)size;
}

static int on_flush(const char *path, struct fuse_file_info *info) { return write_back(info->fh); }
static int on_release(const char *path, struct fuse_file_info *info) { return write_back(info->fh), close(info->fh); }
static int on_mkdir(const char *path, mode_t mode) { return made(path, mkdir(real(path), mode)); }
static int on_symlink(const char *target, const char *path) { return made(path, symlink(target, real(path))); }
static int on_unlink(const char *path) { return result(unlink(real(path))); }
static int on_access(const char *path, int mode) { return result(faccessat(AT_FDCWD, real(path), mode, AT_EACCESS)); }
static int on_rmdir(const char *path) { return result(rmdir(real(path))); }
static int on_statfs(const char *path, struct statvfs *status) { return result(statvfs(".", status)); }

static int on_link(const char *from, const char *to) {
    forget(is_same, to);
    return result(link(real(from), real(to)));
}

static int on_rename(const char *from, const char *to, unsigned flags) {
    int error = result(renameat2(AT_FDCWD, real(from), AT_FDCWD, real(to), flags));
    if (!error) forget(is_same, to);
    return error;
}

static int on_readlink(const char *path, char *target, size_t size) {
    int length = result(readlink(real(path), target, size - 1));
    if (length >= 0) target[length] = 0;
    return length < 0 ? length : 0;
}

static int on_chmod(const char *path, mode_t mode, struct fuse_file_info *info) {
    return result(chmod(real(path), mode));
}

static int on_chown(const char *path, uid_t user, gid_t group, struct fuse_file_info *info) {
    return result(lchown(real(path), user, group));
}

static int on_truncate(const char *path, off_t size, struct fuse_file_info *info) {
    return result(info ? ftruncate(info->fh, size) : truncate(real(path), size));
}

static int on_utimens(const char *path, const struct timespec times[2], struct fuse_file_info *info) {
    return result(utimensat(AT_FDCWD, real(path), times, AT_SYMLINK_NOFOLLOW));
}

static const char *shared;

static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config) {
    config->entry_timeout = config->attr_timeout = config->negative_timeout = 0; /* the kernel must cache nothing */
    config->use_ino = config->direct_io = 1;
    umask(0);
    if (chdir(shared)) abort();
    return NULL;
}

int main(int count, char **words) {
    static const struct fuse_operations operations = {
        .init = on_init, .getattr = on_getattr, .opendir = on_opendir, .readdir = on_readdir, .open = on_open,
        .create = on_create, .read = on_read, .write = on_write, .flush = on_flush, .release = on_release,
        .mkdir = on_mkdir, .symlink = on_symlink, .unlink = on_unlink, .rmdir = on_rmdir, .statfs = on_statfs,
        .link = on_link, .rename = on_rename, .readlink = on_readlink, .chmod = on_chmod, .chown = on_chown,
        .truncate = on_truncate, .utimens = on_utimens, .access = on_access,
    };
    if (count != 3) return fputs("usage: nfs-client FOLDER MOUNTPOINT\n", stderr), 2;
    shared = words[1];
    char *arguments[] = {words[0], "-s", "-o", "allow_other", words[2]};
    return fuse_main(5, arguments, &operations, NULL);
}
