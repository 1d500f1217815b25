// Package setting has the checks that the settings of several packages share. Each error names the key.
package setting

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/user"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"langbox/box"
)

const maxFileSize = 1 << 20

// Between refuses a number outside low..high.
func Between[T ~int](key string, value T, low, high int) error {
	return box.CheckRange(key, int(value), low, high)
}

// ZeroOrBetween is [Between] for a key whose 0 has a meaning of its own.
func ZeroOrBetween[T ~int](key string, value T, low, high int) error {
	if value == 0 {
		return nil
	}
	return Between(key+", unless it is 0,", value, low, high)
}

// OneOf refuses a value that is not among the choices.
func OneOf[T ~string](key string, value T, choices ...string) error {
	if slices.Contains(choices, string(value)) {
		return nil
	}
	return fmt.Errorf("%s must be one of %s, not %.40q", key, strings.Join(choices, ", "), value)
}

// Match refuses a value that is neither empty nor a whole match of pattern. form describes the pattern.
func Match[T ~string](key, form, pattern string, values ...T) error {
	for _, value := range values {
		if value != "" && !regexp.MustCompile("^(?:"+pattern+")$").MatchString(string(value)) {
			return fmt.Errorf("%s must be %s, not %.80q", key, form, value)
		}
	}
	return nil
}

// CleanPaths refuses a path that is not absolute, and cleans the others in place.
func CleanPaths(key string, paths []string) error {
	for i, path := range paths {
		if err := box.CheckPath(key, path); err != nil {
			return err
		}
		paths[i] = filepath.Clean(path)
	}
	return nil
}

// ReadText returns a small file as UTF-8. Editors on Windows write a BOM, and some write UTF-16.
func ReadText(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()

	text := transform.NewReader(file, unicode.BOMOverride(transform.Nop))
	content, err := io.ReadAll(io.LimitReader(text, maxFileSize+1))
	if len(content) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than %d bytes", path, maxFileSize)
	}
	return content, err
}

// CheckPrivate refuses a file that shows a secret to every user.
func CheckPrivate(file, secret string) error {
	info, err := os.Stat(file)
	if err == nil && info.Mode()&0o004 != 0 {
		return fmt.Errorf("every user can read %s: run `chmod o= %s`", secret, file)
	}
	return err
}

// LookupUser takes a name, a number, or uid:gid for a user that this machine does not list.
func LookupUser(name string) (box.User, error) {
	ids := strings.Split(name, ":")
	if len(ids) != 2 {
		account, err := user.Lookup(name)
		if err != nil {
			account, _ = user.LookupId(name)
		}
		if account == nil {
			return box.User{}, errors.New(strings.TrimPrefix(err.Error(), "user: "))
		}
		groups, _ := account.GroupIds() // Without a group file, the user has only its primary group.
		ids = append([]string{account.Uid, account.Gid}, groups...)
	}

	numbers := make([]int, len(ids))
	for i, id := range ids {
		number, err := strconv.ParseUint(id, 10, 31)
		if err != nil {
			return box.User{}, fmt.Errorf("%q is not a name, a number or uid:gid", name)
		}
		numbers[i] = int(number)
	}
	return box.User{UID: numbers[0], GID: numbers[1], Groups: numbers[2:]}, nil
}
