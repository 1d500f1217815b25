//go:build linux

package main

// Only a plain `go build` or `go install` compiles this file, because these enable cgo. The agent
// must run in any image, so it is linked statically. It never looks up a host or a user, so those
// functions of glibc, which would load shared libraries, are replaced with functions that fail.

/*
#cgo LDFLAGS: -static
#include <errno.h>
#include <grp.h>
#include <netdb.h>
#include <pwd.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **result) {
	return EAI_FAIL;
}
void freeaddrinfo(struct addrinfo *list) {}
int getpwnam_r(const char *name, struct passwd *user, char *buffer, size_t size, struct passwd **out) { return ENOSYS; }
int getpwuid_r(uid_t id, struct passwd *user, char *buffer, size_t size, struct passwd **out) { return ENOSYS; }
int getgrnam_r(const char *name, struct group *group, char *buffer, size_t size, struct group **out) { return ENOSYS; }
int getgrgid_r(gid_t id, struct group *group, char *buffer, size_t size, struct group **out) { return ENOSYS; }
int getgrouplist(const char *name, gid_t id, gid_t *groups, int *count) { return -1; }
*/
import "C"
