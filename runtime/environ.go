package runtime

import (
	"slices"
	"strings"

	"langbox/box"
)

// ClientEnv returns, in order, the variables of a client's that matter to the runtime. It is never nil.
// Those by which LangBot launches a runtime are left out: they change with each launch, and one is a secret.
func ClientEnv(environ []string) []string {
	env := []string{}
	for _, entry := range environ {
		switch name, _, _ := strings.Cut(entry, "="); name {
		case "LANGBOT_BOX_CONTROL_TOKEN", "LANGBOT_BOX_TRUSTED_INSTANCE_UUID", "LANGBOT_BOX_CONFIG":
		case "HOME", "PATH", "LANG", "LC_ALL", "LC_CTYPE", "TERM":
			env = append(env, entry)
		default:
			if strings.HasPrefix(name, "E2B_") || strings.HasPrefix(name, "LANGBOT_BOX_") {
				env = append(env, entry)
			}
		}
	}
	slices.Sort(env)
	return env
}

// personal returns the backend as it is for this client.
func (p *Principal) personal(backend box.Backend) box.Backend {
	if inheritor, ok := backend.(box.Inheritor); ok {
		return inheritor.Inherit(p.identity.Env)
	}
	return backend
}
