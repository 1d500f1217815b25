package box

import (
	"cmp"
	"strings"
)

// ArtifactsDir is the directory, in a shape's own, that its sandbox sees at [ArtifactsPath].
const ArtifactsDir = "artifacts"

// A Digest names a tree by its content: "sha256:" and 64 hex digits.
type Digest string

// IsSHA256 reports whether text is a SHA-256 in lower-case hex.
func IsSHA256(text string) bool {
	return len(text) == 64 && strings.Trim(text, "0123456789abcdef") == ""
}

// Hex returns the digest's digits.
func (d Digest) Hex() string { return strings.TrimPrefix(string(d), "sha256:") }

// MountPath returns where a sandbox finds the tree.
func (d Digest) MountPath() string { return ArtifactsPath + "/" + d.Hex() }

// Validate returns an [ErrInvalid] unless the digest has its form.
func (d Digest) Validate() error {
	return require(d.Hex() != string(d) && IsSHA256(d.Hex()),
		"content_digest must be sha256: and 64 lower-case hex digits, not %.80q", d)
}

// An Artifact is a read-only tree that is added to a session, also to one that runs already.
type Artifact struct {
	Digest Digest

	// Where the host has the tree and its manifest. Without them, it must have been prepared.
	HostPath, ManifestPath string
}

func (a Artifact) validate() error {
	if a.HostPath == "" && a.ManifestPath == "" {
		return a.Digest.Validate()
	}
	return cmp.Or(
		a.Digest.Validate(),
		CheckPath("extra_mounts: host_path", a.HostPath),
		CheckPath("extra_mounts: manifest_path", a.ManifestPath),
	)
}
