package sdk

import (
	"fmt"
	"net/url"
	"strings"
)

// Endpoint is an outside service as settings name it, with the key that is sent to it.
type Endpoint struct{ URL, Key string }

// KeyWarning is a warning for Settings.WarnWith if moving to next would send e's key to another server, or else "".
func (e Endpoint) KeyWarning(next Endpoint) string {
	from, to := originOf(e.URL), originOf(next.URL)
	if e.Key == "" || e.Key != next.Key || from == "" || to == "" || from == to {
		return ""
	}
	return fmt.Sprintf("The stored API key, which was set for %s, would be sent to %s. "+
		"To avoid that, replace or remove the key in the same change.", from, to)
}

func originOf(address string) string {
	u, err := url.Parse(strings.TrimSpace(address))
	if err != nil || u.Host == "" {
		return ""
	}
	return u.Scheme + "://" + strings.ToLower(u.Host)
}
