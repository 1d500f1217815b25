//go:build !linux

package rpc

import (
	"errors"
	"net"
)

func peerUID(_, _ *net.TCPAddr) (int, error) {
	return 0, errors.New("only Linux tells which user has connected")
}
