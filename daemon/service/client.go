// Package service lets the users of a machine share one daemon. Each LangBot connects through a bridge, which is
// `langbox stdio` passing its standard streams to a unix socket. The kernel reports which user has connected.
package service

import (
	"errors"
	"fmt"
	"net/url"
	"path/filepath"
	"slices"
	"strings"

	"langbox/box"
	"langbox/rpc"
	"langbox/runtime"
)

const (
	maxWorkdir = 4096
	maxToken   = 1024
	maxEnv     = 64 << 10

	// firstOpenPort is the lowest port that a user other than root can bind.
	firstOpenPort = 1024
)

// A client is the data from which a [Registry] creates a principal. It contains secrets.
type client struct {
	Identity  runtime.Identity `json:"identity"`
	Instance  string           `json:"instance"`
	Token     string           `json:"token"`      // authenticates relays; without a token the client gets no port
	RelayPort uint16           `json:"relay_port"` // on 127.0.0.1; 0 takes a free one
}

// A key identifies a LangBot across its restarts.
type key struct {
	uid               int
	instance, workdir string
}

func (c *client) key() key { return key{c.Identity.User.UID, c.Instance, c.Identity.Workdir} }

// name is the key as a header can have it.
func (c *client) name() string { return url.QueryEscape(fmt.Sprint(c.key())) }

func (c *client) credentials() rpc.Credentials {
	return rpc.Credentials{Token: c.Token, Instance: c.Instance}
}

func (c *client) check() error {
	var err error
	switch workdir := c.Identity.Workdir; {
	case c.Instance == "":
		err = errors.New("LANGBOT_BOX_TRUSTED_INSTANCE_UUID is not set")
	case !filepath.IsAbs(workdir) || len(workdir) > maxWorkdir || strings.ContainsRune(workdir, 0):
		err = fmt.Errorf("the working directory must be an absolute path of at most %d bytes", maxWorkdir)
	case len(c.Token) > maxToken:
		err = fmt.Errorf("LANGBOT_BOX_CONTROL_TOKEN must have at most %d bytes", maxToken)
	case len(strings.Join(c.Identity.Env, "")) > maxEnv:
		err = fmt.Errorf("HOME, PATH, the locale, E2B_* and LANGBOT_BOX_* must have at most %d bytes together", maxEnv)
	default:
		err = c.credentials().Validate()
	}
	if err != nil {
		return box.ErrInvalid.Errorf("%w", err)
	}
	return nil
}

// samePermissions reports whether sandboxes that were created for one identity may be used by the other.
func samePermissions(a, b runtime.Identity) bool {
	return a.User.GID == b.User.GID && slices.Equal(a.User.Groups, b.User.Groups) && slices.Equal(a.Env, b.Env)
}
