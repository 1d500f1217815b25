//go:build !linux

package doctor

import (
	"context"

	"langbox/daemon"
)

// examineGateway has nothing to check, because only jails and containers have a gateway.
func (*Report) examineGateway(context.Context, *daemon.Daemon) {}
