// Package loose decodes JSON values the way LangBot produces them: a number or
// a boolean that came through an environment variable arrives as a string.
// A null leaves the default in place.
package loose

import (
	"bytes"
	"encoding/json"
	"errors"
	"math"
	"reflect"
	"strconv"
	"strings"

	"langbox/box"
)

// MaxEntries bounds the lists and mappings of one request together.
// The largest valid request, a manifest, has about 10,250.
const MaxEntries = 1 << 14

type (
	// Int reads 5, 5.0 or "5".
	Int int
	// Float reads 0.5 or "0.5".
	Float float64
	// Bool reads true, 1, "yes", "On" and their opposites.
	Bool bool
	// String reads text or a number, and trims it.
	String string
	// List reads ["a", "b"] or "a,b".
	List []string
)

// Decode fills v from a JSON object. Its error is a [box.ErrInvalid] that names the field.
func Decode(data []byte, v any) error {
	if len(data) == 0 {
		return nil
	}
	return explain(json.Unmarshal(data, v))
}

// DecodeStrict is [Decode], but it refuses a key that v does not have.
func DecodeStrict(data []byte, v any) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	return explain(decoder.Decode(v))
}

// explain describes a decoding error. It never includes the bad value, which may be a secret.
func explain(err error) error {
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err)
	switch {
	case err == nil:
		return nil
	case !ok:
		return box.ErrInvalid.Errorf("%s", strings.TrimPrefix(err.Error(), "json: "))
	case mismatch.Field == "":
		return box.ErrInvalid.Errorf("expected %s", describe(mismatch.Type))
	default:
		return box.ErrInvalid.Errorf("%s must be %s", wireName(mismatch.Field), describe(mismatch.Type))
	}
}

// wireName drops the Go names of embedded structs from a field's path.
func wireName(field string) string {
	var names []string
	for name := range strings.SplitSeq(field, ".") {
		if name == strings.ToLower(name) {
			names = append(names, name)
		}
	}
	return strings.Join(names, ".")
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Int, reflect.Int64:
		return "a whole number"
	case reflect.Float64:
		return "a number"
	case reflect.Bool:
		return "true or false"
	case reflect.String:
		return "text"
	case reflect.Slice:
		return "a list"
	default:
		return "a mapping of keys to values"
	}
}

// scalar parses the text of a string, number or boolean into *dst.
func scalar[T any](data []byte, dst *T, parse func(string) (T, bool)) error {
	text := string(data)
	switch data[0] {
	case 'n':
		return nil
	case '"':
		if err := json.Unmarshal(data, &text); err != nil {
			return err
		}
	}
	value, ok := parse(strings.TrimSpace(text))
	if !ok || data[0] == '{' || data[0] == '[' {
		return &json.UnmarshalTypeError{Type: reflect.TypeFor[T]()}
	}
	*dst = value
	return nil
}

// UnmarshalJSON implements [json.Unmarshaler].
func (i *Int) UnmarshalJSON(data []byte) error {
	return scalar(data, i, func(text string) (Int, bool) {
		if n, err := strconv.Atoi(text); err == nil {
			return Int(n), true
		}
		f, err := strconv.ParseFloat(text, 64)
		return Int(f), err == nil && f == math.Trunc(f) && math.Abs(f) <= 1<<53
	})
}

// UnmarshalJSON implements [json.Unmarshaler].
func (f *Float) UnmarshalJSON(data []byte) error {
	return scalar(data, f, func(text string) (Float, bool) {
		value, err := strconv.ParseFloat(text, 64)
		return Float(value), err == nil && !math.IsNaN(value) && !math.IsInf(value, 0)
	})
}

// UnmarshalJSON implements [json.Unmarshaler].
func (b *Bool) UnmarshalJSON(data []byte) error {
	return scalar(data, b, func(text string) (Bool, bool) {
		switch strings.ToLower(text) {
		case "true", "1", "yes", "on":
			return true, true
		case "false", "0", "no", "off":
			return false, true
		default:
			return false, false
		}
	})
}

// UnmarshalJSON implements [json.Unmarshaler].
func (s *String) UnmarshalJSON(data []byte) error {
	return scalar(data, s, func(text string) (String, bool) { return String(text), true })
}

// UnmarshalJSON implements [json.Unmarshaler].
func (l *List) UnmarshalJSON(data []byte) error {
	if data[0] != '[' {
		return scalar(data, l, func(text string) (List, bool) {
			items := strings.SplitN(text, ",", MaxEntries+1)
			return listOf(items), len(items) <= MaxEntries
		})
	}
	var items []String
	if err := json.Unmarshal(data, &items); err != nil {
		return &json.UnmarshalTypeError{Type: reflect.TypeFor[List]()}
	}
	*l = listOf(items)
	return nil
}

func listOf[T ~string](items []T) List {
	var list List
	for _, item := range items {
		if text := strings.TrimSpace(string(item)); text != "" {
			list = append(list, text)
		}
	}
	return list
}
