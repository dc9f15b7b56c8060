package edge

import (
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/rs/cors"

	"github.com/nexusd/nexusd/internal/mcp"
)

// parseOrigin returns an origin as a browser writes it. Its scheme may be an app's, such as chrome-extension.
func parseOrigin(text string) (string, error) {
	if strings.Contains(text, "*") || strings.EqualFold(text, "null") {
		return "", fmt.Errorf("--allowed-origin %q would let in pages that you do not know; name each origin", text)
	}
	u, err := url.Parse(strings.ToLower(text))
	var host string
	if err == nil {
		host, err = cleanHost(u.Hostname())
	}
	if err != nil || u.Scheme == "" || u.Scheme == "file" {
		return "", fmt.Errorf(
			"--allowed-origin takes an origin such as https://app.example.com or chrome-extension://ID, not %q", text)
	}
	clean := origin(u.Scheme, host, u.Port()).String()
	if u.User != nil || u.Path != "" && u.Path != "/" || strings.ContainsAny(text, "?#") {
		return "", fmt.Errorf("--allowed-origin must have no path, query, fragment or user name; use %s", clean)
	}
	return clean, nil
}

func parseOrigins(texts []string) (origins []string, err error) {
	for _, text := range strings.Fields(strings.Join(texts, " ")) {
		clean, err := parseOrigin(text)
		if err != nil {
			return nil, err
		}
		origins = append(origins, clean)
	}
	return origins, nil
}

// lists reports whether an Origin header names one of the AllowedOrigins.
func (s *settings) lists(header string) bool {
	clean, err := parseOrigin(header)
	return err == nil && slices.Contains(s.origins, clean)
}

// withCORS answers preflights, and lets a page read next's responses. The origin must have been checked.
func withCORS(next http.Handler) http.Handler {
	return cors.New(cors.Options{
		AllowOriginFunc: func(string) bool { return true },
		AllowedMethods: []string{
			http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodDelete,
		},
		AllowedHeaders: []string{"*"}, // each tool names its own Mcp-Param headers
		ExposedHeaders: []string{
			mcp.HeaderSession, mcp.HeaderVersion, "WWW-Authenticate", "Retry-After", "Allow", "Accept-Ranges",
			"Content-Disposition", "Content-Range", "ETag", "Repr-Digest", "Upload-Offset", "Upload-Complete",
		},
		AllowPrivateNetwork: true,
		MaxAge:              600,
	}).Handler(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		r.Header.Del("Cookie") // a plugin's endpoint may take the owner's sign-in, which such a page must not borrow
		next.ServeHTTP(w, r)
	}))
}
