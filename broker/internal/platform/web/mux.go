package web

import "net/http"

// Mux is a ServeMux that can list its routes, so that a test can hold each to a rule.
type Mux struct {
	mux      http.ServeMux
	Patterns []string
}

// Handle adds a route.
func (m *Mux) Handle(pattern string, handler http.HandlerFunc) {
	m.mux.Handle(pattern, handler)
	m.Patterns = append(m.Patterns, pattern)
}

func (m *Mux) ServeHTTP(w http.ResponseWriter, r *http.Request) { m.mux.ServeHTTP(w, r) }
