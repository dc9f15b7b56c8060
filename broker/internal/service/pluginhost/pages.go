package pluginhost

import (
	"net/http"

	"github.com/nexusd/nexusd/broker/internal/core/authn"
	pb "github.com/nexusd/nexusd/sdk/pluginv1"
)

// Page is a plugin's page of the console.
type Page struct {
	*pb.Page
	Plugin string
}

// Pages lists those of all plugins, running or not.
func (h *Host) Pages() (pages []Page) {
	for _, p := range h.sorted() {
		for _, page := range p.version.Load().GetPages() {
			pages = append(pages, Page{page, p.name})
		}
	}
	return pages
}

// ServePage passes the request for a page to its plugin. It does not wait for one that is not running.
func (h *Host) ServePage(w http.ResponseWriter, r *http.Request, page Page, owner *authn.Principal) error {
	p, err := h.find(page.Plugin)
	if err != nil {
		return err
	}
	if !p.takesCalls() {
		return p.unavailable()
	}
	return p.serveHTTP(w, r, func(*http.Request) (*authn.Principal, error) { return owner, nil })
}

func (p *plugin) takesCalls() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.current != nil && !p.migrating && p.current.ctx.Err() == nil
}
