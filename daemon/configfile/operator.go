// Package configfile reads the operator's file, and the `box` section of LangBot's config.yaml.
package configfile

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"

	"langbox/box"
	"langbox/cgroups"
	"langbox/internal/disk"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/gateway/packages"
	"langbox/internal/gateway/secrets"
	"langbox/internal/loose"
	"langbox/internal/setting"
	"langbox/jail"
	"langbox/oci/containerd"
	"langbox/quota"
	"langbox/remote/kubernetes"
	"langbox/rpc"
	"langbox/runtime/config"
)

// OperatorPath is where the operator's file is, unless a flag says otherwise.
const OperatorPath = "/etc/langbox/config.yaml"

// ErrUnreadable reports that the default file exists, and that this user may not read it.
var ErrUnreadable = errors.New("this user cannot read the operator's rules in " + OperatorPath +
	": use the system service, run `sudo chgrp \"$(id -gn)\" " + OperatorPath + "`" +
	", or set LANGBOX_OPERATOR_CONFIG to a file of your own")

// Operator is the operator's file. Each section's type belongs to the package that the section configures.
type Operator struct {
	config.Operator
	User       loose.String        `json:"user"`
	TCP        rpc.TCP             `json:"tcp"`
	Ceiling    cgroups.Settings    `json:"ceiling"`
	Jail       jail.Settings       `json:"jail"`
	Containerd containerd.Settings `json:"containerd"`
	Kubernetes kubernetes.Settings `json:"kubernetes"`
	Secrets    secrets.Settings    `json:"secrets"`
	Packages   packages.Settings   `json:"packages"`
	Storage    quota.Settings      `json:"storage"`

	Unreadable bool `json:"-"` // These are the defaults, because this user may not read the file.

	// Sections has the JSON of each top-level key that the file sets, to compare and to show. A password is hashed.
	Sections map[string]string `json:"-"`
}

func defaultOperator() *Operator {
	own := config.DefaultOperator()
	return &Operator{
		Operator: *own,
		Ceiling:  cgroups.Settings{CPUWeight: 50, IOWeight: 50, WaitSec: loose.Int(own.Wait.Seconds())},
		Containerd: containerd.Settings{
			Snapshotter:  "overlayfs",
			HostsDirs:    loose.List{"/etc/containerd/certs.d", "/etc/docker/certs.d"},
			DockerFile:   "/etc/docker/daemon.json",
			DockerSocket: "/run/docker.sock",
		},
		Kubernetes: kubernetes.Settings{DiskMB: 4096, StartTimeoutSec: 240},
		Packages:   packages.Settings{CacheMB: 2048},
		Storage: quota.Settings{
			MaxImageMB: 65_536, ScratchMB: loose.Int(own.ScratchMB), SkillsMB: loose.Int(own.SkillsMB),
		},
	}
}

// LoadOperator reads the file at path. If path is "", it reads the default file, which may be missing.
// An unknown key is an error, because a misspelt limit would otherwise be ignored.
func LoadOperator(path string) (*Operator, error) {
	file := cmp.Or(path, OperatorPath)
	content, err := setting.ReadText(file)
	if path == "" && errors.Is(err, fs.ErrPermission) {
		return nil, ErrUnreadable
	}
	if err != nil && (path != "" || !errors.Is(err, fs.ErrNotExist)) {
		return nil, err
	}

	root, err := parseYAML(file, content)
	if err != nil {
		return nil, err
	}
	o, err := decodeOperator(root)
	if err != nil {
		cause, _, _ := strings.Cut(err.Error(), "\n") // Later mistakes may only follow from the first.
		return nil, fmt.Errorf("%s: %s%s%s", file, lineOf(root, cause), cause, syntaxHint(content))
	}

	if strings.Contains(string(o.Network.Proxy), "@") {
		return o, setting.CheckPrivate(file, "the password in network.proxy")
	}
	return o, nil
}

// lineOf finds the first line at which the file, cut after that line, has the mistake.
// This works for every check, so the packages that own the checks need not know of YAML.
func lineOf(root *yaml.Node, mistake string) string {
	line := firstLine(root, func(part *yaml.Node) bool {
		_, err := decodeOperator(part)
		return err != nil && strings.Contains(err.Error(), mistake)
	})
	if line == 0 || strings.HasPrefix(mistake, "yaml: ") {
		return "" // The mistake is in an environment variable, or has its line already.
	}
	return fmt.Sprintf("line %d: ", line)
}

func decodeOperator(root *yaml.Node) (*Operator, error) {
	var written document
	if err := root.Decode(&written); err != nil {
		return nil, errors.New(strings.ReplaceAll(err.Error(), "\n ", ""))
	}
	data, err := json.Marshal(written)
	if err != nil {
		return nil, fmt.Errorf("a key is not text, or a number is not finite: %w", err)
	}
	o := defaultOperator()
	if err := loose.DecodeStrict(data, o); err != nil {
		return nil, err
	}

	o.Jail.Engine = cmp.Or(loose.String(os.Getenv("LANGBOX_JAIL_ENGINE")), o.Jail.Engine)
	o.Containerd.Address = cmp.Or(loose.String(os.Getenv("CONTAINERD_ADDRESS")), o.Containerd.Address)
	o.Kubernetes.AgentImage = cmp.Or(loose.String(os.Getenv("LANGBOX_AGENT_IMAGE")), o.Kubernetes.AgentImage)
	if size := os.Getenv("LANGBOX_PACKAGE_CACHE_MB"); size != "" {
		if err := o.Packages.CacheMB.UnmarshalJSON([]byte(strconv.Quote(size))); err != nil {
			return nil, errors.New("LANGBOX_PACKAGE_CACHE_MB must be a number")
		}
	}

	o.JailPaths, o.Reserve = o.Jail.ReadOnlyPaths, disk.Reserve(o.Ceiling.FreeDiskMB)
	o.ScratchMB, o.SkillsMB = int(o.Storage.ScratchMB), int(o.Storage.SkillsMB)
	o.Sections = sectionsOf(written)
	o.Wait = time.Duration(o.Ceiling.WaitSec) * time.Second
	return o, o.check(written)
}

func (o *Operator) check(written document) error {
	if o.Kubernetes.Enabled && len(o.Secrets) > 0 {
		return errors.New("pods do not pass the gateway that adds secrets: remove `secrets`, or kubernetes.enabled")
	}
	_, userErr := o.lookupUser()
	_, secretsErr := o.Secrets.Parse()
	return errors.Join(
		o.Check(),
		userErr,
		o.TCP.Check(),
		o.Ceiling.Check(),
		o.Jail.Check(),
		setting.CleanPaths("containerd.hosts_dirs", o.Containerd.HostsDirs),
		o.Kubernetes.Check(),
		secretsErr,
		o.Packages.Check(),
		o.Storage.Check(),
		o.checkWrittenNetwork(written),
		o.checkWrittenSecrets(written),
	)
}

// checkWrittenNetwork refuses what decodes to a default, but allows more than the writer may have meant.
func (o *Operator) checkWrittenNetwork(written document) error {
	n := &o.Network
	section, _ := written["network"].(document)
	private, hasPrivate := section["allow_private"]
	switch {
	case hasPrivate && private == nil:
		return errors.New("network.allow_private must be true or false")
	case hasPrivate && !bool(n.AllowPrivate) && n.Mode == netpolicy.ModeHost:
		return netpolicy.CannotFilter("allow_private: false")
	}

	err := checkWrittenRules(section, n.Allow, n.Deny)
	entries, _ := written["servers"].([]any)
	for i, entry := range entries {
		keys, _ := entry.(document)
		if own := o.Servers[i].Network; own != nil {
			section, _ = keys["network"].(document)
			err = errors.Join(err, checkWrittenRules(section, own.Allow, own.Deny))
		}
	}
	return err
}

func checkWrittenRules(section document, allow, deny loose.List) error {
	_, hasAllow := section["allow"]
	writtenAllow, _ := section["allow"].([]any)
	writtenDeny, _ := section["deny"].([]any)
	switch {
	case hasAllow && len(allow) == 0:
		return errors.New("network.allow is empty: " +
			"write `allow: ['*']` to allow the internet, or `deny: ['*']` to allow nothing")
	case len(writtenAllow) > len(allow) || len(writtenDeny) > len(deny):
		return errors.New("network.allow or deny has an empty rule (YAML drops a word that starts with #, ! or &)")
	}
	return nil
}

// checkWrittenSecrets refuses an empty `users`, `workspaces` or `servers`, which would give the secret to everyone.
func (o *Operator) checkWrittenSecrets(written document) error {
	entries, _ := written["secrets"].([]any)
	for i, entry := range entries {
		keys, _ := entry.(document)
		_, hasUsers := keys["users"]
		_, hasWorkspaces := keys["workspaces"]
		if hasUsers && len(o.Secrets[i].Users) == 0 || hasWorkspaces && len(o.Secrets[i].Workspaces) == 0 {
			return fmt.Errorf("secrets: entry %d: users or workspaces is empty: remove the key to give the secret to all", i+1)
		}
		if _, hasServers := keys["servers"]; hasServers && len(o.Secrets[i].Servers) == 0 {
			return fmt.Errorf("secrets: entry %d: servers is empty: remove the key to give the secret to all", i+1)
		}
	}
	return nil
}

func (o *Operator) lookupUser() (box.User, error) {
	if o.User == "" {
		return box.CurrentUser(), nil
	}
	user, err := setting.LookupUser(string(o.User))
	if err != nil {
		return user, fmt.Errorf("user: %w", err)
	}
	return user, nil
}

// Owner returns the user that sandboxes run as: the configured user, or else the daemon's user.
func (o *Operator) Owner() (box.User, error) {
	owner, err := o.lookupUser()
	switch self := box.CurrentUser(); {
	case err != nil || self.UID == 0:
		return owner, err
	case self.UID == owner.UID:
		return self, nil
	}
	return owner, fmt.Errorf("user: only a daemon that runs as root can act as %s", o.User)
}
