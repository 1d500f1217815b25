//go:build !linux

package keeper

import (
	"errors"
	"net"
)

func (*Hub) handOver(*net.TCPConn, *Ticket) error { return errors.ErrUnsupported }
