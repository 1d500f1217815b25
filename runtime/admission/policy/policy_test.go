package policy

import (
	"testing"

	"langbox/box"
	"langbox/internal/expect"
	"langbox/internal/gateway/netpolicy"
	"langbox/internal/loose"
	"langbox/runtime/config"
)

func newRules(t *testing.T, sections config.Sections) Rules {
	c, err := sections.Parse("/")
	expect.NoError(t, err)
	return Rules{Operator: config.DefaultOperator(), Config: c}
}

func TestAClientCannotLiftTheOperatorsCPULimit(t *testing.T) {
	spec, container := new(box.DefaultSpec()), box.Docker.Traits()
	for name, restrict := range map[string]func(*config.Operator){
		"max.cpus":       func(o *config.Operator) { o.Max.CPUs = 2 },
		"require_limits": func(o *config.Operator) { o.RequireLimits = new(loose.Bool(true)) },
	} {
		rules := newRules(t, config.Sections{"docker": []byte(`{"cpu_limit_enabled": false}`)})
		lifted := rules.Resources(spec, container)
		expect.Equal(t, "the CPUs of a container", lifted.Limits.CPUs, 0)
		expect.Equal(t, "the CPUs of a jail", rules.Resources(spec, box.Nsjail.Traits()).Limits.CPUs, 1)
		expect.NoError(t, rules.CheckResources(lifted, spec, container))
		restrict(rules.Operator)
		expect.Equal(t, "the CPUs under "+name, rules.Resources(spec, container).Limits.CPUs, 1)
		expect.Mentions(t, rules.CheckResources(lifted, spec, container), "cpus must have a limit")
	}
}

func TestATakeoverChecksEveryCeiling(t *testing.T) {
	spec, jail := new(box.DefaultSpec()), box.Nsjail.Traits()
	spec.Network = box.NetworkOn
	for want, restrict := range map[string]func(*config.Operator){
		"max.cpus":             func(o *config.Operator) { o.Max.CPUs = 0.5 },
		"max.memory_mb":        func(o *config.Operator) { o.Max.MemoryMB = 64 },
		"max.pids_limit":       func(o *config.Operator) { o.Max.PIDs = 64 },
		"storage.scratch_mb":   func(o *config.Operator) { o.ScratchMB = 1 },
		"network.mode":         func(o *config.Operator) { o.Network.Mode = netpolicy.ModeOff },
		"jail.read_only_paths": func(o *config.Operator) { o.JailPaths = nil },
	} {
		rules := newRules(t, nil)
		rules.Operator.Network.Mode, rules.Operator.JailPaths = netpolicy.ModeHost, []string{"/opt/tools"}
		has := rules.Resources(spec, jail)
		expect.NoError(t, rules.CheckResources(has, spec, jail))
		restrict(rules.Operator)
		expect.Mentions(t, rules.CheckResources(has, spec, jail), want)
	}
	for _, enforced := range []box.Enforced{{PIDs: true, CPU: true}, {Memory: true, CPU: true}, {Memory: true, PIDs: true}} {
		expect.Mentions(t, CheckEnforced(&config.Operator{RequireLimits: new(loose.Bool(true))}, box.Traits{}, enforced), "require_limits")
	}
}

func TestMemoryAndPIDsMustBeLimitedByDefault(t *testing.T) {
	operator, pod := config.DefaultOperator(), box.Traits{Isolated: true, Remote: true, Container: true}
	for _, traits := range []box.Traits{box.Nsjail.Traits(), box.Docker.Traits(), box.Host.Traits(), pod} {
		expect.NoError(t, CheckEnforced(operator, traits, box.Enforced{Memory: true, PIDs: true}))
		for _, enforced := range []box.Enforced{{}, {Memory: true, CPU: true}, {PIDs: true, CPU: true}} {
			expect.Mentions(t, CheckEnforced(operator, traits, enforced), "require_limits: false")
			expect.NoError(t, CheckEnforced(&config.Operator{RequireLimits: new(loose.Bool(false))}, traits, enforced))
		}
	}
	expect.NoError(t, CheckEnforced(operator, box.E2B.Traits(), box.Enforced{}))
}
