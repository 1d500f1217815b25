package readiness

import (
	"fmt"
	"testing"

	"langbox/internal/expect"
	"langbox/runtime/admission/policy"
	"langbox/runtime/config"
)

func TestTheCapsAreProbed(t *testing.T) {
	for want, loosen := range map[string]func(*config.Policy){
		"<nil>; <nil>":             func(*config.Policy) {},
		"two sessions was not":     func(p *config.Policy) { p.MaxSessions = 2 },
		"<nil>; a grant of a mana": func(p *config.Policy) { p.MaxProcesses = 1 },
		"a second session was not refused; a managed process was not": func(p *config.Policy) { p.Required = false },
	} {
		c, err := config.Sections{"admission": []byte(`{"required": true}`)}.Parse("/")
		expect.NoError(t, err)
		loosen(&c.Admission.Policy)
		found := testCaps(policy.Rules{Operator: config.DefaultOperator(), Config: c})
		expect.Mentions(t, fmt.Sprintf("%v; %v", found[checkSessionCap], found[checkProcessCap]), want)
	}
}
