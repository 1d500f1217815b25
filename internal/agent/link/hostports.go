package link

import (
	"fmt"
	"strconv"
	"strings"
)

// flagHostPort names a port of the sandbox's 127.0.0.1 that leads to the host.
const flagHostPort = "--host-port="

// HostPortFlags returns the agent's flags for the operator's host ports.
func HostPortFlags(ports []uint16) (flags []string) {
	for _, port := range ports {
		flags = append(flags, fmt.Sprint(flagHostPort, port))
	}
	return flags
}

// HostPorts is the inverse of [HostPortFlags]. It ignores other flags.
func HostPorts(flags []string) (ports []uint16) {
	for _, flag := range flags {
		text, found := strings.CutPrefix(flag, flagHostPort)
		if port, err := strconv.ParseUint(text, 10, 16); found && err == nil {
			ports = append(ports, uint16(port))
		}
	}
	return ports
}
