package daemon

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	containerdlog "github.com/containerd/log"

	"langbox/cgroups"
	"langbox/daemon/configfile"
	"langbox/hostexec"
	"langbox/internal/agent/spawn"
	"langbox/internal/gateway"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/gateway/packages"
	"langbox/internal/loose"
	"langbox/jail"
	"langbox/oci/containerd"
	"langbox/oci/local"
	"langbox/quota"
	"langbox/remote/kubernetes"
	"langbox/systemd"
)

func reclaim(sandboxDir string) error {
	if err := cgroups.Reclaim(sandboxDir); err != nil {
		return err
	}
	return new(quota.Manager).Reclaim(sandboxDir)
}

func (d *Daemon) addBackends() error {
	if !d.guest {
		spawn.RelaxTimers()
	}
	d.addQuotas()
	s := d.Settings
	if s.Kubernetes.Enabled { // If the cluster fails, no session may move into the daemon's own pod.
		backend := kubernetes.NewBackend(&s.Kubernetes, &s.Network, s.Reserve, d.State, d.Log)
		d.Backends, d.Protected = append(d.Backends, backend), backend.SecretFiles()
		return nil
	}

	machine := &local.Machine{
		Owner: d.Owner, State: d.State, Agent: filepath.Join(d.State.Dir, "langbox-agent"),
		HostNetwork: s.Network.Mode == netpolicy.ModeHost, ServerEgress: s.Egress, Log: d.Log,
	}
	if err := d.addGateway(machine); err != nil {
		return err
	}
	if err := d.State.Populate(func(string) error { return d.options.InstallAgent(machine.Agent) }); err != nil {
		return err
	}
	d.addCgroups(machine)

	store := NewImageStore(s)
	d.Protected = append(d.Protected, "/var/lib/containerd", "/var/lib/docker")
	if socket := store.Socket(); filepath.IsAbs(socket) {
		d.Protected = append(d.Protected, socket)
	}

	d.Backends = append(d.Backends, containerd.NewBackend(machine, store, string(s.Containerd.Runtime)))
	for _, engine := range []string{jail.Builtin, jail.Nsjail} { // The built-in engine starts the same jail faster.
		if forced := string(s.Jail.Engine); forced == "" || forced == engine {
			backend := jail.NewBackend(machine, engine, s.JailPaths)
			backend.Trusted = d.trusted
			d.Backends = append(d.Backends, backend)
		}
	}
	d.Backends = append(d.Backends, hostexec.NewBackend(machine))
	return nil
}

func (d *Daemon) addQuotas() {
	d.Storage.Quotas = &quota.Manager{State: d.State.Root, Settings: d.Settings.Storage}

	var soft loose.Bool // As in LangBot's own runtime, an invalid value means false.
	_ = soft.UnmarshalJSON(strconv.AppendQuote(nil, os.Getenv("LANGBOT_BOX_ALLOW_UNSAFE_SOFT_STORAGE_LIMITS")))
	d.Storage.AllowSoft = bool(soft)
}

func (d *Daemon) addCgroups(machine *local.Machine) {
	s := &d.Settings.Ceiling
	machine.Cgroups = &cgroups.Manager{Log: d.Log, Guest: d.guest, Ceiling: cgroups.Ceiling{
		MemoryMB: int(s.MemoryMB), PIDs: int(s.PIDs), CPUWeight: int(s.CPUWeight), IOWeight: int(s.IOWeight),
		FreeMemoryMB: int(s.FreeMemoryMB), FreeDisk: d.Operator.Reserve,
	}}
	machine.Cgroups.Relieve = d.StopIdleServer
	d.Ceiling, d.releases = machine.Cgroups, append(d.releases, machine.Cgroups.Close)
	d.placeDaemon = machine.Cgroups.Prepare
	if systemd.Running() {
		scopes := &systemd.Manager{}
		machine.Cgroups.Scopes, d.releases = scopes, append(d.releases, scopes.Close)
	}
}

// addGateway gives the machine its network rules, its secrets and the package cache.
func (d *Daemon) addGateway(machine *local.Machine) (err error) {
	log.SetOutput(io.Discard) // net/http logs there what a server sends unasked, which may echo a secret.
	s := d.Settings
	if machine.Egress, err = s.Network.Policy(); err != nil {
		return err
	}

	machine.Handlers = &gateway.Handlers{Seed: d.State.Seed}
	if machine.Handlers.Secrets, err = s.Secrets.Parse(); err != nil {
		return err
	}
	for _, secret := range machine.Handlers.Secrets {
		if jail.Sees(secret.File, s.JailPaths) {
			return fmt.Errorf("secrets: every jail can see %s: move the file, for example to /etc/langbox/secrets", secret.File)
		}
		d.Protected = append(d.Protected, secret.File)
	}

	if s.Packages.CacheMB > 0 && s.Network.Mode == netpolicy.ModeFiltered {
		d.Packages = d.newPackageCache(gateway.Dialer{Policy: machine.Egress})
		machine.Handlers.Packages, d.MoreMetrics = d.Packages, d.Packages.WriteMetrics
		machine.OfflinePackages = bool(s.Packages.Offline)
	}
	return nil
}

func (d *Daemon) newPackageCache(dialer gateway.Dialer) *packages.Cache {
	s, transport := &d.Settings.Packages, dialer.NewTransport()
	transport.DisableCompression = false
	transport.ForceAttemptHTTP2 = false // On one shared connection, a stall would hold every download.
	return packages.New(packages.Options{
		Dir: filepath.Join(d.State.Root, "packages"), Staging: d.State.Dir, SettingsDir: gateway.FilesPath,
		MaxBytes: int64(s.CacheMB) << 20, Reserve: d.Operator.Reserve,
		NPM: string(s.NPM), PyPI: string(s.PyPI), PublicPaths: bool(s.PublicPaths),
		Transport: transport, Check: dialer.Check, Log: d.Log,
	})
}

// NewImageStore returns containerd's images, as the operator's file describes them. It makes no request.
func NewImageStore(operator *configfile.Operator) *containerd.Store {
	containerdlog.L.Logger.SetOutput(io.Discard) // The library also returns each error that it logs.
	s := &operator.Containerd
	return &containerd.Store{
		Address:      string(s.Address),
		Snapshotter:  string(s.Snapshotter),
		DockerSocket: strings.TrimPrefix(string(s.DockerSocket), "unix://"),
		Reserve:      operator.Reserve,
		Registries:   containerd.Registries{HostsDirs: s.HostsDirs, DaemonJSON: string(s.DockerFile)},
	}
}

// leaveService moves the keepers' process out of the daemon's unit, which systemd empties at each restart.
func leaveService(pid int) error {
	if os.Getenv("INVOCATION_ID") == "" || !systemd.Running() {
		return nil
	}
	manager := &systemd.Manager{}
	defer manager.Close()
	return manager.StartKeepers(context.Background(), pid)
}
