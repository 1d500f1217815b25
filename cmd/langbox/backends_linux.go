package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"path/filepath"
	"strings"

	containerdlog "github.com/containerd/log"

	"langbox/box"
	"langbox/cgroups"
	"langbox/cmd/langbox/internal/agentbin"
	"langbox/cmd/langbox/internal/doctor"
	"langbox/daemon/configfile"
	"langbox/hostexec"
	"langbox/internal/disk"
	"langbox/internal/gateway"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/gateway/packages"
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
	return quota.Reclaim(sandboxDir)
}

func (e *engine) addBackends() error {
	operator := e.operator
	if operator.Kubernetes.Enabled { // If the cluster fails, no session may move into the daemon's own pod.
		backend := kubernetes.NewBackend(&operator.Kubernetes, &operator.Network, operator.Reserve, e.State, e.Log)
		e.Backends, e.Protected = append(e.Backends, backend), backend.SecretFiles()
		return nil
	}
	machine := &local.Machine{Owner: e.owner, State: e.State, Cgroups: newCgroups(&operator.Ceiling), HostNetwork: operator.Network.Mode == netpolicy.ModeHost, Log: e.Log}
	var err error
	if machine.Egress, err = operator.Network.Policy(); err != nil {
		return err
	}
	if machine.Handlers, err = newHandlers(operator); err != nil {
		return err
	}
	if operator.Packages.CacheMB > 0 && operator.Network.Mode != netpolicy.ModeHost && operator.Network.Mode != netpolicy.ModeOff {
		e.packages = e.newPackageCache(gateway.Dialer{Policy: machine.Egress})
		machine.Handlers.Packages, e.MoreMetrics = e.packages, e.packages.WriteMetrics
	}
	machine.Agent = agentbin.Path(e.State.Dir)
	if err := e.State.Populate(agentbin.Install); err != nil {
		return err
	}
	e.Ceiling, machine.Cgroups.Log, machine.Cgroups.Guest = machine.Cgroups, e.Log, e.guest
	scopes := &systemd.Manager{}
	if systemd.Running() {
		machine.Cgroups.Scopes = scopes
	}
	e.release = func() {
		machine.Cgroups.Close()
		scopes.Close()
	}
	store := newStore(operator)
	e.Backends = append(e.Backends, containerd.NewBackend(machine, store, string(operator.Containerd.Runtime)))
	for _, name := range []string{jail.Builtin, jail.Nsjail} { // the built-in engine starts the same jail faster
		if forced := string(operator.Jail.Engine); forced == "" || forced == name {
			e.Backends = append(e.Backends, jail.NewBackend(machine, name, operator.Jail.ReadOnlyPaths))
		}
	}
	e.Backends = append(e.Backends, hostexec.NewBackend(machine))
	e.fdStore = &local.FDStore{Machine: machine}

	e.Protected = []string{"/var/lib/containerd", "/var/lib/docker"}
	if socket := store.Socket(); filepath.IsAbs(socket) {
		e.Protected = append(e.Protected, socket)
	}
	for _, secret := range machine.Handlers.Secrets {
		e.Protected = append(e.Protected, secret.File)
	}
	return nil
}

func newCgroups(c *cgroups.Settings) *cgroups.Manager {
	return &cgroups.Manager{Ceiling: cgroups.Ceiling{
		MemoryMB: int(c.MemoryMB), PIDs: int(c.PIDs), CPUWeight: int(c.CPUWeight), IOWeight: int(c.IOWeight),
		FreeMemoryMB: int(c.FreeMemoryMB), FreeDisk: disk.Reserve(c.FreeDiskMB),
	}}
}

func newHandlers(operator *configfile.Operator) (h *local.Handlers, err error) {
	log.SetOutput(io.Discard) // net/http logs there what a server sends unasked, which may echo a secret.
	h = &local.Handlers{}
	if h.Secrets, err = operator.Secrets.Parse(); err != nil {
		return nil, err
	}
	for _, secret := range h.Secrets {
		if jail.Sees(secret.File, operator.Jail.ReadOnlyPaths) {
			return nil, fmt.Errorf("secrets: every jail can see %s: move the file, for example to /etc/langbox/secrets", secret.File)
		}
	}
	return h, nil
}

func (e *engine) newPackageCache(dialer gateway.Dialer) *packages.Cache {
	c, transport := &e.operator.Packages, dialer.NewTransport()
	transport.DisableCompression = false
	transport.ForceAttemptHTTP2 = false // On one shared connection, a stall would hold every download.
	return packages.New(packages.Options{
		Dir: filepath.Join(e.State.Root, "packages"), Staging: e.State.Dir, MaxBytes: int64(c.CacheMB) << 20, Reserve: e.operator.Reserve,
		NPM: string(c.NPM), PyPI: string(c.PyPI), SettingsDir: local.HandlerPath, Transport: transport, Check: dialer.Check, Log: e.Log,
		PublicPaths: bool(c.PublicPaths),
	})
}

func (e *engine) examineGateway(ctx context.Context, report *doctor.Report) {
	policy, _ := e.operator.Network.Policy() // The engine has started with it.
	report.ExamineSecrets(ctx, e.operator, gateway.Dialer{Policy: policy})
	report.ExaminePackages(e.packages)
}

func newStore(operator *configfile.Operator) *containerd.Store {
	containerdlog.L.Logger.SetOutput(io.Discard) // The library also returns each error that it logs.
	c := operator.Containerd
	return &containerd.Store{
		Address:      string(c.Address),
		Snapshotter:  string(c.Snapshotter),
		DockerSocket: strings.TrimPrefix(string(c.DockerSocket), "unix://"),
		Reserve:      operator.Reserve,
		Registries:   containerd.Registries{HostsDirs: c.HostsDirs, DaemonJSON: string(c.DockerFile)},
	}
}

// trustCommands tells the jails that all commands are the operator's own.
func trustCommands(backends []box.Backend) {
	for _, backend := range backends {
		if backend, ok := backend.(*jail.Backend); ok {
			backend.Trusted = true
		}
	}
}
