package doctor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"langbox/daemon"
	"langbox/daemon/configfile"
	"langbox/internal/gateway"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/gateway/packages"
	"langbox/internal/gateway/secrets"
)

func (r *Report) examineGateway(ctx context.Context, d *daemon.Daemon) {
	r.examineSecrets(ctx, d.Settings)
	r.examinePackages(d.Packages)
}

// examineSecrets checks that each secret can be read, and that the network rules allow its hosts. It contacts no host.
func (r *Report) examineSecrets(ctx context.Context, operator *configfile.Operator) {
	policy, _ := operator.Network.Policy()
	list, _ := operator.Secrets.Parse() // The operator's file has been checked.
	if len(list) == 0 {
		return
	}
	if mode := operator.Network.Mode; mode != netpolicy.ModeFiltered {
		r.add("secrets", Warning, "network.mode is %s, so no sandbox gets a secret: use `mode: filtered`", mode)
		return
	}
	if _, err := gateway.HostRoots(); err != nil {
		r.add("secrets", Warning, "no sandbox gets a secret: %v", err)
		return
	}
	for _, secret := range list {
		r.examineSecret(ctx, &secret, gateway.Dialer{Policy: policy})
	}
	r.add("secrets", Info, "only jails and containers with the network on get secrets; "+
		"E2B and host get neither a value nor a placeholder")
}

func (r *Report) examineSecret(ctx context.Context, secret *secrets.Secret, dialer gateway.Dialer) {
	_, err := secret.Read()
	var hosts []string
	for _, origin := range secret.Origins {
		hosts = append(hosts, origin.String())
		if refusal := dialer.Check(ctx, origin); refusal != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", origin, refusal))
		}
	}
	switch info, _ := os.Stat(secret.File); {
	case err != nil:
		r.addFailure("secret."+secret.Env, err, "")
	case info != nil && info.Mode()&0o004 != 0:
		r.add("secret."+secret.Env, Warning, "every user can read the file: run `chmod o= %s`", secret.File)
	default:
		r.add("secret."+secret.Env, OK, "is sent to %s", strings.Join(hosts, ", "))
	}
}

// examinePackages reports the size of the package cache, which may be nil, and asks each upstream for one page.
func (r *Report) examinePackages(cache *packages.Cache) {
	if cache == nil {
		r.add("packages", Info,
			"the package cache is off: it needs packages.cache_mb above 0, and `network.mode: filtered`")
		return
	}
	indexes := cache.Indexes()
	r.add("packages", OK, "%s holds %d of %d MB", cache.Dir, cache.Size()>>20, cache.MaxBytes>>20)
	for _, index := range indexes {
		switch code := "packages." + index.Name; {
		case index.URL == "":
			r.add(code, Info, "nothing is cached: %v", index.Unused)
		case index.Unused != nil:
			r.add(code, Warning, "sandboxes do not get %s, and nothing is cached: %v", index.URL, index.Unused)
		case index.Silent != nil:
			r.add(code, Warning, "sandboxes get only what is cached of %s: %v", index.URL, index.Silent)
		case index.Doubt != nil:
			r.add(code, Warning, "%s is cached, but check that URL: %v", index.URL, index.Doubt)
		default:
			r.add(code, OK, "%s is cached, at %v", index.URL, index.Origins)
		}
	}
}
