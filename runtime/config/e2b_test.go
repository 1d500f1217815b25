package config

import (
	"fmt"
	"strings"
	"testing"

	"langbox/box"
	"langbox/internal/expect"
)

func TestE2BSite(t *testing.T) {
	for _, c := range []struct {
		config         E2B
		session        box.Account
		client, daemon string
		want           string
	}{
		{want: "needs an API key"},
		{config: E2B{APIKey: "mine"}, want: "{{mine https://api.e2b.app  base} e2b.app}"},
		{config: E2B{APIKey: "mine", APIURL: "A.invalid/", Template: "t"}, want: "{{mine https://api.a.invalid  t} a.invalid}"},
		{config: E2B{APIKey: "mine", APIURL: "HTTPS://api.a.invalid/"}, want: "{{mine https://api.a.invalid  base} a.invalid}"},
		{config: E2B{APIKey: "mine", APIURL: "http://a.invalid:3000"}, want: "{{mine http://a.invalid:3000  base} }"},
		{config: E2B{APIKey: "mine", APIURL: "https://u:secret@a.invalid"}, want: "without credentials"},
		{config: E2B{APIKey: "mine", SandboxURL: "secret.invalid"}, want: "sandbox_url (or E2B_SANDBOX_URL) must be"},
		{config: E2B{APIKey: "secret\nX: y"}, want: "has a space"},
		{config: E2B{APIKey: "mine", APIURL: "a.invalid"}, daemon: "E2B_API_KEY=d E2B_API_URL=d.invalid", want: "{{d https://api.d.invalid  base} d.invalid}"},
		{config: E2B{APIURL: "d.invalid", Template: "t"}, daemon: "E2B_API_KEY=d E2B_DOMAIN=d.invalid", want: "{{d https://api.d.invalid  t} d.invalid}"},
		{config: E2B{APIKey: "mine", APIURL: "a.invalid"}, daemon: "E2B_API_KEY=secret", want: "{{mine https://api.a.invalid  base} a.invalid}"},
		{config: E2B{APIURL: "a.invalid"}, daemon: "E2B_API_KEY=secret", want: "that a client chose"},
		{config: E2B{SandboxURL: "http://a.invalid"}, daemon: "E2B_API_KEY=secret", want: "that a client chose"},
		{config: E2B{APIURL: "a.invalid"}, client: "E2B_API_KEY=secret", daemon: "E2B_API_KEY=secret", want: "that a client chose"},
		{client: "E2B_DOMAIN=a.invalid", daemon: "E2B_API_KEY=secret", want: "that a client chose"},
		{client: "E2B_API_URL=a.invalid", daemon: "E2B_API_KEY=secret E2B_API_URL=d.invalid", want: "that a client chose"},
		{client: "E2B_API_KEY=c E2B_DOMAIN=c.invalid", daemon: "E2B_API_KEY=secret E2B_API_URL=d.invalid", want: "{{c https://api.c.invalid  base} c.invalid}"},
		{session: box.Account{APIURL: "a.invalid"}, config: E2B{APIKey: "secret"}, daemon: "E2B_API_KEY=secret", want: "needs an API key"},
		{session: box.Account{APIKey: "s", APIURL: "s.invalid"}, daemon: "E2B_SANDBOX_URL=http://d.invalid", want: "{{s https://api.s.invalid  base} s.invalid}"},
	} {
		site, err := c.config.Site(c.session, strings.Fields(c.client), strings.Fields(c.daemon))
		got := fmt.Sprint(site, err)
		if expect.Mentions(t, got, c.want); strings.Contains(got, "secret") {
			t.Errorf("%+v gave %s", c, got)
		}
	}
}
