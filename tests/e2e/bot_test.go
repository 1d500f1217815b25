//go:build linux

package e2e

import (
	"net"

	. "langbox/tests/harness"
)

func relayPortIsFree() bool {
	listener, err := net.Listen("tcp", RelayAddress)
	return err == nil && listener.Close() == nil
}
