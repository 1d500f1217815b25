// Package cgroups limits, measures and kills the process trees of a sandbox,
// on cgroup v2 and v1. All sandboxes have one parent, which has the ceiling. Below it, every sandbox has this layout:
//
//	top           limited to the sum of the budgets below
//	├─ agent/     separate, so that a full pids.max cannot starve the agent
//	├─ work/      the session's budget
//	│  └─ cmd-N/  one command
//	└─ proc-N/    one managed process, with a budget of its own
package cgroups

import "langbox/box"

// agentBudget limits the agent. The top cgroup's limits include this budget.
var agentBudget = box.Limits{CPUs: 1, MemoryMB: 64, PIDs: 64}

// The kernel's bounds.
const (
	maxPIDs     = 1 << 22
	minCPUQuota = 1000
)

// CPUPeriod is the period of a CPU quota, in microseconds.
const CPUPeriod = 100_000

// ParentLimits returns the limits of a top cgroup that contains the agent and the given budgets.
func ParentLimits(budgets ...box.Limits) box.Limits {
	sum := agentBudget
	unlimitedCPU := false
	for _, budget := range budgets {
		sum.MemoryMB += budget.MemoryMB
		sum.PIDs = min(sum.PIDs+budget.PIDs, maxPIDs)
		sum.CPUs += budget.CPUs
		unlimitedCPU = unlimitedCPU || budget.CPUs == 0
	}
	if unlimitedCPU {
		sum.CPUs = 0
	}
	return sum
}

// CPUQuota converts a number of CPUs to microseconds per [CPUPeriod].
func CPUQuota(cpus float64) int64 { return max(int64(cpus*CPUPeriod), minCPUQuota) }
