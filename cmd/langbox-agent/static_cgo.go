//go:build linux

package main

// Only a plain `go build` or `go install` compiles this file, because these enable cgo. The agent
// must run in any image, so it is linked statically. It never resolves a name, so the resolver
// of glibc, which would load shared libraries, is replaced with functions that fail.

/*
#cgo LDFLAGS: -static
#include <netdb.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints, struct addrinfo **result) { return EAI_FAIL; }
void freeaddrinfo(struct addrinfo *list) {}
*/
import "C"
