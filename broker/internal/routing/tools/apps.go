package tools

import (
	"context"
	"slices"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/authn"
	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/fleet"
	"github.com/nexusd/nexusd/broker/internal/platform/memory"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/internal/wire"
)

// maxApps bounds the fleet's list, and appTries the nodes that one read asks.
const maxApps, appTries = 1_000, 3

// apps are the pages in which a client shows tools' results. They are the resources of /mcp.
type apps struct {
	listed []wire.View
	places map[string][]Place // by URI
}

// add takes those of a node's pages that belong to a tool which the caller may use there.
func (a *apps) add(central *central, caller *authn.Principal, node *fleet.Node) {
	offer := node.Offer()
	for _, view := range offer.Views {
		at := slices.IndexFunc(offer.Tools, func(tool catalog.Tool) bool {
			return tool.View == view.URI && central.mayUse(caller, &tool)
		})
		if at < 0 || a.places[view.URI] == nil && len(a.listed) == maxApps {
			continue
		}
		if a.places[view.URI] == nil {
			a.listed = append(a.listed, view)
		}
		a.places[view.URI] = append(a.places[view.URI], Place{Node: node, Server: offer.Tools[at].Server})
	}
}

func (s *Service) hasApps(caller *authn.Principal) bool {
	return len(s.View(caller, Place{}).apps.listed) > 0
}

func (s *Service) isForApps(caller *authn.Principal, request Request) bool {
	return slices.Contains([]string{mcp.ListResources, mcp.ListTemplates, mcp.ReadResource}, request.Method) &&
		request.Place == Place{} && s.hasApps(caller)
}

func (s *Service) serveApps(
	ctx context.Context, caller *authn.Principal, request Request, record *audit.Record,
) (result mcp.Object, err error) {
	offered, uri := s.View(caller, Place{}).apps, mcp.AsObject(request.Extra).Text("uri")
	if request.Method != mcp.ReadResource {
		return mcp.AsObject(catalog.ListViews(request.Method, offered.listed)), nil
	}
	if offered.places[uri] == nil {
		return nil, catalog.ErrNoView(uri)
	}
	// A node cannot change when it was paired, so a newcomer cannot put its page in the place of another's.
	places := slices.DeleteFunc(slices.Clone(offered.places[uri]), func(place Place) bool {
		return !place.Node.Link.Status().Online
	})
	slices.SortStableFunc(places, func(a, b Place) int {
		return a.Node.Record().PairedAt.Compare(b.Node.Record().PairedAt)
	})
	err = fault.New(fault.NodeOffline, "Every node that has this page is offline.")
	for _, place := range places[:min(len(places), appTries)] {
		record.Node, record.NodeID = place.Node.Record().Name, place.Node.ID
		call := wire.Call{Server: place.Server, Method: request.Method, Extra: request.Extra}
		if result, err = s.readApp(ctx, caller, place.Node, uri, call, request.Memory, record); err == nil || ctx.Err() != nil {
			break
		}
	}
	return result, err
}

func (s *Service) readApp(
	ctx context.Context, caller *authn.Principal, node *fleet.Node, uri string, call wire.Call,
	room *memory.Reservation, record *audit.Record,
) (mcp.Object, error) {
	offered := node.Offer().Tools
	ctx, release := caller.BindWhile(ctx, func() bool {
		return slices.ContainsFunc(offered, func(tool catalog.Tool) bool {
			return tool.View == uri && allowsOnNode(caller, node, &tool)
		})
	})
	defer release()
	return s.converse(ctx, caller, node, call, Request{Caller: fleet.Caller{Memory: room}}, record)
}
