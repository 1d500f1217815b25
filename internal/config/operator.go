package config

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"slices"
	"sort"
	"strconv"
	"strings"

	"langbox/box"
	"langbox/internal/loose"
)

// OperatorPath is where the operator's file is, unless a flag says otherwise.
const OperatorPath = "/etc/langbox/config.yaml"

// MaxTimeoutSec is the longest timeout that a client can give a command.
const MaxTimeoutSec = 86_400

const (
	maxProcesses  = 65_536
	maxSpares     = 64
	maxValueLines = 64 // how far errorLine looks for the end of a value
)

// The values of `audit`, which say how much of a command is logged.
const (
	auditDigest = "digest"
	AuditFull   = "full"
	AuditOff    = "off"
)

// Operator is the operator's file: a ceiling that no client can raise.
type Operator struct {
	User          loose.String  `json:"user"`
	MountRoots    loose.List    `json:"mount_roots"`
	AllowHost     loose.Bool    `json:"allow_host"`
	RequireLimits *loose.Bool   `json:"require_limits"` // nil requires limits on memory and PIDs
	Audit         loose.String  `json:"audit"`
	Shell         loose.String  `json:"shell"`
	TCP           TCP           `json:"tcp"`
	Max           Ceiling       `json:"max"`
	Ceiling       SharedCeiling `json:"ceiling"`
	Jail          Jail          `json:"jail"`
	Containerd    Containerd    `json:"containerd"`
	Kubernetes    Kubernetes    `json:"kubernetes"`
	Network       Network       `json:"network"`
	Secrets       Secrets       `json:"secrets"`
	Packages      Packages      `json:"packages"`
	Storage       Storage       `json:"storage"`
	E2B           E2BCeiling    `json:"e2b"`

	Unreadable bool `json:"-"` // These are the defaults, because this user may not read the file.
}

// Ceiling holds the largest values that a client may ask for.
type Ceiling struct {
	Sessions   loose.Int   `json:"sessions"`  // for each user
	Processes  loose.Int   `json:"processes"` // managed processes, for each user
	Spares     loose.Int   `json:"spares"`    // sandboxes that wait for a session, for all users together
	CPUs       loose.Float `json:"cpus"`
	MemoryMB   loose.Int   `json:"memory_mb"`
	PIDs       loose.Int   `json:"pids_limit"`
	TimeoutSec loose.Int   `json:"timeout_sec"`
}

// Jail configures the jail engines.
type Jail struct {
	Engine        loose.String `json:"engine"` // "" means builtin, if it works
	ReadOnlyPaths loose.List   `json:"read_only_paths"`
}

// Containerd configures the containerd backend.
type Containerd struct {
	Address      loose.String `json:"address"`
	Runtime      loose.String `json:"runtime"`
	Snapshotter  loose.String `json:"snapshotter"`
	HostsDirs    loose.List   `json:"hosts_dirs"`
	DockerFile   loose.String `json:"docker_daemon_json"`
	DockerSocket loose.String `json:"docker_socket"`
}

// DefaultOperator returns the settings of a machine with no operator's file.
func DefaultOperator() *Operator {
	return &Operator{
		AllowHost: true,
		Audit:     auditDigest,
		Storage:   defaultStorage(),
		Packages:  Packages{CacheMB: 2048},
		Ceiling:   defaultCeiling(),
		E2B:       E2BCeiling{Allow: new(loose.Bool(true))},
		Max:       Ceiling{Sessions: maxSessions, Processes: 1024, Spares: 4, CPUs: box.MaxCPUs, MemoryMB: box.MaxMemoryMB, PIDs: box.MaxPIDs, TimeoutSec: MaxTimeoutSec},
		Containerd: Containerd{
			Snapshotter:  "overlayfs",
			HostsDirs:    loose.List{"/etc/containerd/certs.d", "/etc/docker/certs.d"},
			DockerFile:   "/etc/docker/daemon.json",
			DockerSocket: "/run/docker.sock",
		},
		Kubernetes: Kubernetes{DiskMB: 4096, StartTimeoutSec: 240},
		Network:    Network{Mode: networkFiltered, MaxConnections: 256},
	}
}

// ErrUnreadable reports that the default file exists, and that this user may not read it.
var ErrUnreadable = errors.New("this user cannot read the operator's rules in " + OperatorPath +
	": use the system service, run `sudo chgrp \"$(id -gn)\" " + OperatorPath + "`" +
	", or set LANGBOX_OPERATOR_CONFIG to a file of your own")

// LoadOperator reads the file at path. If path is "", it reads the default file, which may be missing.
// An unknown key is an error, because a misspelt limit would otherwise be ignored.
func LoadOperator(path string) (*Operator, error) {
	file := cmp.Or(path, OperatorPath)
	content, err := readText(file)
	if path == "" && errors.Is(err, fs.ErrPermission) {
		return nil, ErrUnreadable
	}
	if err != nil && (path != "" || !errors.Is(err, fs.ErrNotExist)) {
		return nil, err
	}
	written, err := parseYAML(file, content)
	if err != nil {
		return nil, err
	}
	o, err := decodeOperator(written)
	if err != nil {
		return nil, fmt.Errorf("%s: %s%w%s", file, errorLine(content, err), err, syntaxHint(content))
	}
	if strings.Contains(string(o.Network.Proxy), "@") {
		if err := checkPrivate(file, "the password in network.proxy"); err != nil {
			return nil, err
		}
	}
	return o, nil
}

// checkPrivate refuses a file that shows a secret to every user.
func checkPrivate(file, secret string) error {
	info, err := os.Stat(file)
	if err == nil && info.Mode()&0o004 != 0 {
		return fmt.Errorf("every user can read %s: run `chmod o= %s`", secret, file)
	}
	return err
}

func decodeOperator(written document) (*Operator, error) {
	o := DefaultOperator()
	data, err := json.Marshal(written)
	if err == nil {
		err = loose.DecodeStrict(data, o)
	}
	if err != nil {
		return nil, err
	}
	o.Jail.Engine = loose.String(strings.ToLower(cmp.Or(os.Getenv("LANGBOX_JAIL_ENGINE"), string(o.Jail.Engine))))
	o.Containerd.Address = cmp.Or(loose.String(os.Getenv("CONTAINERD_ADDRESS")), o.Containerd.Address)
	if size := os.Getenv("LANGBOX_PACKAGE_CACHE_MB"); size != "" && o.Packages.CacheMB.UnmarshalJSON([]byte(strconv.Quote(size))) != nil {
		return nil, errors.New("LANGBOX_PACKAGE_CACHE_MB must be a number")
	}
	o.Kubernetes.AgentImage = cmp.Or(loose.String(os.Getenv("LANGBOX_AGENT_IMAGE")), o.Kubernetes.AgentImage)
	o.Network.Mode = loose.String(strings.ToLower(string(o.Network.Mode)))
	o.Audit = loose.String(strings.ToLower(string(o.Audit)))
	return o, cmp.Or(o.check(), o.Network.checkWritten(written), o.Secrets.check(written))
}

// errorLine finds the line of an error by binary search: it is the first line at which the file, cut after
// that line, gives the same error. This works for every check, so the checks need no line numbers.
func errorLine(content []byte, want error) string {
	ends := []int{0}
	for line := range bytes.Lines(content) {
		ends = append(ends, ends[len(ends)-1]+len(line))
	}
	line := sort.Search(len(ends), func(n int) bool {
		// A cut inside brackets or quotes moves on to their end.
		for _, end := range ends[n:min(n+maxValueLines, len(ends))] {
			if written, err := parseYAML("", content[:end]); err == nil {
				_, err = decodeOperator(written)
				return err != nil && err.Error() == want.Error()
			}
		}
		return false
	})
	if line == 0 || line == len(ends) {
		return "" // The error comes from an environment variable.
	}
	return fmt.Sprintf("line %d: ", line)
}

func (o *Operator) check() error {
	err := o.Network.check()
	if o.Max.CPUs <= 0 {
		err = errors.New("max.cpus must be above 0")
	}
	return cmp.Or(err, o.Storage.check(), o.Packages.check(), o.Ceiling.check(), o.E2B.check(), o.Kubernetes.check(len(o.Secrets) > 0),
		oneOf("jail.engine (or LANGBOX_JAIL_ENGINE)", cmp.Or(o.Jail.Engine, "builtin"), "builtin", "nsjail"),
		oneOf("network.mode", o.Network.Mode, networkFiltered, NetworkHost, NetworkOff),
		oneOf("audit", o.Audit, auditDigest, AuditFull, AuditOff),
		o.checkShell(),
		o.TCP.check(),
		o.checkUser(),
		cleanPaths("mount_roots", o.MountRoots),
		cleanPaths("jail.read_only_paths", o.Jail.ReadOnlyPaths),
		checkShared(o.Jail.ReadOnlyPaths),
		cleanPaths("containerd.hosts_dirs", o.Containerd.HostsDirs),
		box.CheckRange("max.sessions", int(o.Max.Sessions), 0, maxSessions),
		box.CheckRange("max.processes", int(o.Max.Processes), 0, maxProcesses),
		box.CheckRange("max.spares", int(o.Max.Spares), 0, maxSpares),
		box.CheckRange("max.memory_mb", int(o.Max.MemoryMB), box.MinMemoryMB, box.MaxMemoryMB),
		box.CheckRange("max.pids_limit", int(o.Max.PIDs), 1, box.MaxPIDs),
		box.CheckRange("max.timeout_sec", int(o.Max.TimeoutSec), 1, MaxTimeoutSec),
	)
}

var shellName = regexp.MustCompile(`^((/[\w.+-]+)+|[a-z0-9]*)$`)

func (o *Operator) checkShell() error {
	if !strings.HasPrefix(string(o.Shell), "/") {
		o.Shell = loose.String(strings.ToLower(string(o.Shell)))
	}
	if !shellName.MatchString(string(o.Shell)) {
		return fmt.Errorf("shell must be a name such as bash, or an absolute path, with no options, not %.40q", o.Shell)
	}
	return nil
}

func (o *Operator) checkUser() error {
	if o.User == "" {
		return nil
	}
	if _, err := lookupUser(string(o.User)); err != nil {
		return fmt.Errorf("user: %w", err)
	}
	return nil
}

func oneOf(field string, value loose.String, choices ...string) error {
	if slices.Contains(choices, string(value)) {
		return nil
	}
	return fmt.Errorf("%s must be one of %s, not %.40q", field, strings.Join(choices, ", "), value)
}

func cleanPaths(field string, paths []string) error {
	for i, path := range paths {
		if err := box.CheckPath(field, path); err != nil {
			return err
		}
		paths[i] = filepath.Clean(path)
	}
	return nil
}

func checkShared(paths []string) error {
	for _, path := range paths {
		for _, own := range []string{"/etc/passwd", "/proc/1", "/sys/devices", "/dev/null", "/tmp", "/var/tmp", "/home/sandbox", box.ArtifactsPath} {
			if box.Within(own, path) {
				return fmt.Errorf("jail.read_only_paths: %s would cover the jail's own %s: name a directory below it", path, own)
			}
		}
	}
	return nil
}

// Owner returns the user that sandboxes run as: the configured user, or else the daemon's user.
// The setting is a name, a number, or uid:gid for a user that this machine does not list.
func (o *Operator) Owner() (owner box.User, err error) {
	if o.User == "" {
		return box.CurrentUser(), nil
	}
	if owner, err = lookupUser(string(o.User)); err != nil {
		return owner, fmt.Errorf("user: %w", err)
	}
	switch self := box.CurrentUser(); self.UID {
	case 0:
		return owner, nil
	case owner.UID:
		return self, nil
	default:
		return owner, fmt.Errorf("user: only a daemon that runs as root can act as %s", o.User)
	}
}

func lookupUser(name string) (owner box.User, err error) {
	ids := strings.Split(name, ":")
	if len(ids) != 2 {
		account, err := user.Lookup(name)
		if err != nil {
			account, _ = user.LookupId(name)
		}
		if account == nil {
			return owner, err
		}
		groups, _ := account.GroupIds() // Without a group file, the user has only its primary group.
		ids = append([]string{account.Uid, account.Gid}, groups...)
	}
	numbers := make([]int, len(ids))
	for i, id := range ids {
		number, err := strconv.ParseUint(id, 10, 31)
		if err != nil {
			return owner, fmt.Errorf("%q is not a name, a number or uid:gid", name)
		}
		numbers[i] = int(number)
	}
	return box.User{UID: numbers[0], GID: numbers[1], Groups: numbers[2:]}, nil
}
