//go:build linux

package systemd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"sync"
	"time"

	sd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
	"golang.org/x/sync/semaphore"

	"langbox/box"
	"langbox/cgroups"
)

const (
	callTimeout = 30 * time.Second
	maxLabel    = 120

	// maxStarts keeps a burst of sessions from using up callTimeout in systemd's queue, which runs one at a time.
	maxStarts = 4

	// stopTimeout is the time from SIGTERM to SIGKILL when systemd stops a scope, as it does at a reboot.
	// The wait always lasts this long, because the agent is PID 1 of its namespace and ignores SIGTERM.
	stopTimeout = 2 * time.Second
)

var starts = semaphore.NewWeighted(maxStarts)

// Running reports whether systemd is this machine's init.
func Running() bool {
	info, err := os.Lstat("/run/systemd/system")
	return err == nil && info.IsDir()
}

// A Manager talks to the system's service manager for root, and to the user's service
// manager for other users. It implements [cgroups.Scopes].
type Manager struct {
	mu   sync.Mutex
	conn *sd.Conn // guarded by mu
}

// Connect reports whether the manager can be reached.
func (m *Manager) Connect(ctx context.Context) error {
	return m.call(ctx, "reach systemd", func(context.Context, *sd.Conn) error { return nil })
}

// Start returns once pid is in a new scope.
func (m *Manager) Start(ctx context.Context, unit, label string, pid int, limits box.Limits) error {
	if err := starts.Acquire(ctx, 1); err != nil {
		return err
	}
	defer starts.Release(1)
	properties := append(liveProperties(label, limits),
		sd.PropSlice(cgroups.Slice),
		sd.PropPids(uint32(pid)),
		// Delegation also keeps one out-of-memory kill from stopping the whole
		// scope. OOMPolicy would too, but systemd 249 rejects it here.
		property("Delegate", true),
		property("CollectMode", "inactive-or-failed"),
		property("TimeoutStopUSec", uint64(stopTimeout.Microseconds())),
	)
	return m.job(ctx, "start "+unit, func(ctx context.Context, conn *sd.Conn, result chan<- string) (int, error) {
		return conn.StartTransientUnitContext(ctx, unit, "fail", properties, result)
	})
}

// StartKeepers moves the process that holds LangBot's connections out of the service, so that it outlives a restart.
func (m *Manager) StartKeepers(ctx context.Context, pid int) error {
	unit := fmt.Sprintf("langbox-keepers-%d.scope", pid)
	properties := []sd.Property{
		sd.PropDescription("LangBot's connections to langbox"),
		sd.PropPids(uint32(pid)),
		property("CollectMode", "inactive-or-failed"),
		property("TimeoutStopUSec", uint64(stopTimeout.Microseconds())),
	}
	return m.job(ctx, "start "+unit, func(ctx context.Context, conn *sd.Conn, result chan<- string) (int, error) {
		return conn.StartTransientUnitContext(ctx, unit, "fail", properties, result)
	})
}

// Update sets the description and limits of a scope.
func (m *Manager) Update(ctx context.Context, unit, label string, limits box.Limits) error {
	return m.call(ctx, "update "+unit, func(ctx context.Context, conn *sd.Conn) error {
		return conn.SetUnitPropertiesContext(ctx, unit, true, liveProperties(label, limits)...)
	})
}

// Describe implements [cgroups.Scopes].
func (m *Manager) Describe(ctx context.Context, unit, label string) error {
	return m.call(ctx, "describe "+unit, func(ctx context.Context, conn *sd.Conn) error {
		return conn.SetUnitPropertiesContext(ctx, unit, true, sd.PropDescription(describe(label)))
	})
}

// Stop returns once the scope is gone.
func (m *Manager) Stop(ctx context.Context, unit string) error {
	err := m.job(ctx, "stop "+unit, func(ctx context.Context, conn *sd.Conn, result chan<- string) (int, error) {
		return conn.StopUnitContext(ctx, unit, "replace", result)
	})
	if refusal, ok := errors.AsType[dbus.Error](err); ok && refusal.Name == "org.freedesktop.systemd1.NoSuchUnit" {
		return nil // systemd has already removed the empty scope.
	}
	return err
}

// Close disconnects.
func (m *Manager) Close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.conn != nil {
		m.conn.Close()
		m.conn = nil
	}
}

// describe quotes the label, because the label is untrusted and a terminal will show it.
func describe(label string) string {
	if label == "" {
		return "langbox spare sandbox"
	}
	return "langbox sandbox " + strconv.QuoteToGraphic(fmt.Sprintf("%.*s", maxLabel, label))
}

func property(name string, value any) sd.Property {
	return sd.Property{Name: name, Value: dbus.MakeVariant(value)}
}

// liveProperties returns the properties that can change while the scope runs.
func liveProperties(label string, limits box.Limits) []sd.Property {
	properties := []sd.Property{
		sd.PropDescription(describe(label)),
		property("MemoryMax", uint64(limits.MemoryMB)<<20),
		property("MemorySwapMax", uint64(0)),
		property("TasksMax", uint64(limits.PIDs)),
	}
	if limits.CPUs > 0 {
		// systemd stores whole percents, and would round down at its next reload.
		const percent = 10_000
		perSecond := uint64(cgroups.CPUQuota(limits.CPUs)) * (1_000_000 / cgroups.CPUPeriod)
		properties = append(properties, property("CPUQuotaPerSecUSec", (perSecond+percent-1)/percent*percent))
	}
	return properties
}

// job calls queue, and waits for the job to finish. The D-Bus call itself only queues the job.
func (m *Manager) job(
	ctx context.Context, what string, queue func(context.Context, *sd.Conn, chan<- string) (int, error),
) error {
	return m.call(ctx, what, func(ctx context.Context, conn *sd.Conn) error {
		result := make(chan string, 1)
		if _, err := queue(ctx, conn, result); err != nil {
			return err
		}
		select {
		case outcome := <-result:
			if outcome != "done" {
				return fmt.Errorf("the job ended as %q", outcome)
			}
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	})
}

func (m *Manager) call(ctx context.Context, what string, do func(context.Context, *sd.Conn) error) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	conn, err := m.connection(ctx)
	if err == nil {
		err = do(ctx, conn)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}

// connection returns the connection to the bus, and reconnects if the bus has restarted.
func (m *Manager) connection(ctx context.Context) (*sd.Conn, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.conn != nil && m.conn.Connected() {
		return m.conn, nil
	}
	if m.conn != nil {
		m.conn.Close()
	}
	var err error
	if os.Geteuid() == 0 {
		m.conn, err = sd.NewWithContext(context.WithoutCancel(ctx))
	} else {
		m.conn, err = sd.NewConnection(dialUserBus)
	}
	return m.conn, err
}

// dialUserBus uses the fixed path of the user's bus. A service has no variable that names the
// bus, and the library would then start a new bus with dbus-launch.
func dialUserBus() (*dbus.Conn, error) {
	return dbus.Connect(fmt.Sprintf("unix:path=/run/user/%d/bus", os.Geteuid()))
}
