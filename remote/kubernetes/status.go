//go:build linux

package kubernetes

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"time"

	"langbox/box"
)

// ending returns why a pod no longer runs, or nil.
func (p *pod) ending() error {
	for _, c := range p.Status.Conditions {
		if c.Type == "DisruptionTarget" && c.Status == "True" {
			return fmt.Errorf("the pod was evicted (%v)", c.cause)
		}
	}
	if p.Status.Phase == "Failed" && p.Status.Reason != "" {
		return fmt.Errorf("the node ended the pod (%v)", p.Status.cause)
	}
	for _, c := range slices.Concat(p.Status.InitContainers, p.Status.Containers) {
		switch end := c.State.Terminated; {
		case end == nil || end.ExitCode == 0 && c.Name != sandboxContainer:
		case end.Reason == "OOMKilled":
			return errors.New("the pod was killed for exceeding its memory limit (memory_mb)")
		case p.Metadata.Deleted == "":
			return fmt.Errorf("the pod's container %s ended with status %d (%v)", c.Name, end.ExitCode, end.cause)
		}
	}
	if p.Metadata.Deleted != "" {
		return errDeleted
	}
	return nil
}

// stuck returns why a pod cannot start without help, or nil.
func (p *pod) stuck() error {
	for _, c := range slices.Concat(p.Status.InitContainers, p.Status.Containers) {
		switch why := c.State.Waiting; why.Reason {
		case "ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName":
			return fmt.Errorf("the node cannot pull the image %s (%v)", c.Image, why)
		case "CreateContainerConfigError", "CreateContainerError", "RunContainerError":
			return fmt.Errorf("the node cannot start the container %s (%v)", c.Name, why)
		}
	}
	return nil
}

// unschedulable returns why no node takes a pod, or nil.
func (p *pod) unschedulable() error {
	for _, c := range p.Status.Conditions {
		if c.Type == "PodScheduled" && c.Status == "False" {
			return box.ErrCapacity.Errorf("the pod cannot be scheduled (%v)", c.cause)
		}
	}
	return nil
}

func (p *pod) running() bool {
	return len(p.Status.Containers) > 0 && p.Status.Containers[0].State.Running != nil
}

// awaitRunning waits for a new pod. If no node takes it, the cluster gets a quarter of the time to make room.
func (m *machine) awaitRunning(ctx context.Context, timeout time.Duration) error {
	late, overdue := time.After(timeout/4), time.After(timeout)
	for {
		p, changed := m.watcher.status(m.Pod)
		switch {
		case m.ctx.Err() != nil:
			return box.ErrUnavailable.Errorf("%s", context.Cause(m.ctx).Error())
		case p.running():
			return nil
		case p.stuck() != nil:
			return box.ErrUnavailable.Errorf("%w", p.stuck())
		case late == nil && p.unschedulable() != nil:
			return p.unschedulable()
		}
		select {
		case <-changed:
		case <-late:
			late = nil
		case <-overdue:
			return box.ErrUnavailable.Errorf("the pod did not start within %v (kubernetes.start_timeout_sec): %s",
				timeout, m.api.lastEvent(ctx, m.Pod))
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// lastEvent prefers a warning. Some failures, such as that of a runtime, show only in events.
func (a *api) lastEvent(ctx context.Context, name string) string {
	var events struct {
		Items []struct {
			cause
			Type string `json:"type"`
		} `json:"items"`
	}
	path := a.path("events?fieldSelector=" + url.QueryEscape("involvedObject.name="+name))
	if err := a.call(ctx, http.MethodGet, path, nil, &events); err != nil {
		return "cannot list its events: " + err.Error()
	}
	last, warned := "it has no events", false
	for _, event := range events.Items {
		if warning := event.Type == "Warning"; warning || !warned {
			last, warned = event.String(), warning
		}
	}
	return last
}
