package box

// A Bound is what limits the bytes and files in a writable place.
type Bound string

// The bounds.
const (
	Unbounded Bound = ""
	ByProject Bound = "project_quota" // the file system's own quota
	ByImage   Bound = "image"         // a file system of its own, in a file
	ByMemory  Bound = "memory"        // a tmpfs
)

// FilesPerMB is how many files each megabyte of a quota allows: as many as it has blocks.
const FilesPerMB = 256

// KeepQuota is the limit that leaves a directory's quota as it is.
const KeepQuota = -1

// Quotas has the kernel limit what directories hold. Its methods are safe for concurrent use.
type Quotas interface {
	// Method returns what would bound a directory in dir, or why nothing can and the fix.
	Method(dir string) (Bound, error)

	// Hold marks a resolved path as in use, and limits the directory to limitMB where it can; 0 lifts the limit.
	// All its holders share the lowest of their limits. It may become a mount point meanwhile, so open it afterwards.
	Hold(path string, owner User, limitMB int) (*Quota, error)

	// MakeDir makes a bounded directory in the directory of a sandbox, or says why it cannot.
	MakeDir(sandboxDir, name string, limitMB int) (path string, bound Bound, err error)
	// DirMethod is Method for the directories that MakeDir makes.
	DirMethod() (Bound, error)
	// DirBytes measures a directory from MakeDir without reading it. It returns 0 for a directory that is gone.
	DirBytes(path string) int64
	// Reclaim undoes MakeDir, so that the sandbox's directory can be removed.
	Reclaim(sandboxDir string) error

	// IsImage reports whether Hold has put a directory in an image, which is in the state directory.
	IsImage(dir string) bool
	// Unflushed returns what the image of a directory, from Hold or MakeDir, holds and has not yet taken of its disk.
	Unflushed(dir string) int64
}

// A Disk is a file system on which a sandbox can take space.
type Disk struct {
	Top     string       // its highest directory
	Scratch func() int64 // if set, measures the sandbox's scratch space there
	// Images has the directories of the sandbox that are in an image there. Each function is [Quotas.Unflushed].
	Images map[string]func() int64
}

// A Quota is one hold on a directory.
type Quota struct {
	Bound   Bound
	Missing error // why the limit that was asked for is not in force
	Release func()
}

// Scratch is the storage behind a sandbox's /tmp, HOME and writable root. See [Traits.RootInScratch].
type Scratch struct {
	Bound Bound
	Dir   string // if a quota or an image bounds it; else that is the shape's own directory
	MB    int    // unless Unbounded
}
