package packages

import (
	"encoding/json"
	"errors"
	"io"
	"sync"
)

// maxValue bounds one element of a page, or any one value beside the list of elements.
const maxValue = 2 << 20

// decoding lets one page be decoded at a time, which bounds the memory and the CPU that strangers' packages can take.
var decoding sync.Mutex

// eachElement decodes the elements of the array or object at one key of a JSON object, one at a time.
func eachElement[T any](body io.Reader, key string, visit func(*T)) error {
	decoding.Lock()
	defer decoding.Unlock()
	limited := &io.LimitedReader{R: body, N: maxValue}
	d := json.NewDecoder(limited)
	return eachMember(d, limited, func(name string) error {
		if name != key {
			return d.Decode(new(skipped))
		}
		return eachMember(d, limited, func(string) error {
			var element T
			err := d.Decode(&element)
			if _, odd := errors.AsType[*json.UnmarshalTypeError](err); err == nil || odd {
				visit(&element)
				return nil
			}
			return err
		})
	})
}

// eachMember reads an array or an object. It calls decode for each value, which has no name in an array.
func eachMember(d *json.Decoder, limited *io.LimitedReader, decode func(name string) error) error {
	open, err := d.Token()
	if _, nested := open.(json.Delim); !nested {
		return err
	}
	for limited.N = maxValue; d.More(); limited.N = maxValue {
		var key json.Token
		if open == json.Delim('{') {
			if key, err = d.Token(); err != nil {
				return err
			}
		}
		name, _ := key.(string)
		if err := decode(name); err != nil {
			return err
		}
	}
	_, err = d.Token()
	return err
}

// skipped takes any value, and keeps no copy of it.
type skipped struct{}

func (skipped) UnmarshalJSON([]byte) error { return nil }
