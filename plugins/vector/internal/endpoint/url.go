package endpoint

import (
	"errors"
	"net/url"
	"path"
	"strings"
)

// Resolve turns an origin, a base URL or a full one into the URL to post to. Its
// errors do not repeat the address, which may hold a password.
func Resolve(address string) (string, error) {
	u, err := url.Parse(address)
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "":
		return "", errors.New("it must be an http or https URL, such as http://127.0.0.1:11434")
	case u.User != nil:
		return "", errors.New("it may not hold a user name or a password; set api_key instead")
	}
	u.Path, u.Fragment = strings.TrimRight(u.Path, "/"), ""
	switch path.Base(u.Path) {
	case ".":
		u.Path = "/v1/embeddings"
	case "embeddings", "embedding", "embed":
	default:
		u.Path += "/embeddings"
	}
	return u.String(), nil
}
