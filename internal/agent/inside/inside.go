// Package inside defines the paths, names and addresses inside every isolated sandbox.
package inside

import (
	"net/netip"

	"langbox/box"
)

// Paths.
const (
	Agent  = box.PrivatePath + "/agent"
	BinDir = box.PrivatePath + "/bin" // last on PATH; has `python` where there is only `python3`
)

// ConnectMode makes the [Agent] join its standard streams to a port of the sandbox's loopback, which is its argument.
const ConnectMode = "connect"

// Extensions to the OCI spec of a jail.
const (
	BundleRoot  = "rootfs"               // a mount's source below this is a directory of the root itself
	RootOptions = "langbox.root.options" // the annotation with the options of a jail's tmpfs
	// A mount option: skip the mount if the sandbox's user may not reach the mount point.
	NoFail = "nofail"
)

// Names.
const (
	Hostname  = "langbox"
	HostAlias = "host.langbox.internal" // the real host, on the ports that the operator opens
)

// These addresses are in 198.18.0.0/15, which is reserved for benchmarks.
// The lower half is left for fake-IP proxies on the host.
var (
	SelfAddr     = netip.AddrFrom4([4]byte{198, 19, 0, 1})
	HostAddr     = netip.AddrFrom4([4]byte{198, 19, 0, 2})
	ResolverAddr = netip.AddrFrom4([4]byte{198, 19, 0, 3})
)

// A name gets a synthetic address from one of these pools if the sandbox cannot use the name's own addresses.
// Fetch tools refuse every range that IANA has reserved. So public servers get the range that the amateur radio
// network keeps for tests: it looks public, and is not routed.
var (
	PublicPool  = netip.MustParsePrefix("44.128.0.0/16")
	PrivatePool = netip.MustParsePrefix("198.19.0.0/16")
)
