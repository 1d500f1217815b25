package runtime

import (
	"context"

	"langbox/box"
	"langbox/internal/config"
)

// Offer is the earlier name of [BackendStatus].
//
// Deprecated: Use [BackendStatus].
type Offer = BackendStatus

// Survey is the earlier name of [BackendQuery].
//
// Deprecated: Use [BackendQuery].
type Survey = BackendQuery

// Order is the earlier name of [Request].
//
// Deprecated: Use [Request].
type Order = Request

// Bequest is the earlier name of [SavedClient].
//
// Deprecated: Use [SavedClient].
type Bequest SavedClient

// Offers is the earlier name of [Principal.BackendStatuses].
//
// Deprecated: Use [Principal.BackendStatuses].
func (p *Principal) Offers(ctx context.Context, query BackendQuery) []BackendStatus {
	return p.BackendStatuses(ctx, query)
}

// Impose is the earlier name of [Workspace.ApplyPolicy].
//
// Deprecated: Use [Workspace.ApplyPolicy].
func (w *Workspace) Impose(ctx context.Context, r *Request) error { return w.ApplyPolicy(ctx, r) }

// DownloadFolder is the earlier name of [Workspace.DownloadDir].
//
// Deprecated: Use [Workspace.DownloadDir].
func (w *Workspace) DownloadFolder(ctx context.Context, ref SessionRef, dir string) (Download, error) {
	return w.DownloadDir(ctx, ref, dir)
}

// Bequeath is the earlier name of [Principal.Persist].
//
// Deprecated: Use [Principal.Persist].
func (p *Principal) Bequeath(note any) { p.Persist(note) }

// Bequests is the earlier name of [Runtime.SavedClients].
//
// Deprecated: Use [Runtime.SavedClients].
func (r *Runtime) Bequests() (clients []*Bequest) {
	for _, client := range r.SavedClients() {
		clients = append(clients, (*Bequest)(client))
	}
	return clients
}

// Claim is the earlier name of [SavedClient.Restore].
//
// Deprecated: Use [SavedClient.Restore].
func (c *Bequest) Claim(ctx context.Context, identity Identity, sections config.Sections) *Principal {
	return (*SavedClient)(c).Restore(ctx, identity, sections)
}

// CheckTemplate reports whether an E2B account can start its template. The zero account stands for the config's.
//
// Deprecated: Use [Principal.BackendStatuses] with CheckTemplate set.
func (p *Principal) CheckTemplate(ctx context.Context, account box.Account) error {
	return checkTemplate(ctx, p.choose(ctx, box.E2B, account))
}
