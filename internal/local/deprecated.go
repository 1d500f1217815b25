//go:build linux

// Package local keeps a type's earlier import path, which is in the signatures of deprecated functions.
package local

import "langbox/oci/local"

// Machine is [local.Machine].
type Machine local.Machine
