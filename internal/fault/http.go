package fault

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
)

var statuses = map[Code]int{
	InvalidArgument:      http.StatusBadRequest,
	ConfirmationRequired: http.StatusBadRequest,
	Unauthorized:         http.StatusUnauthorized,
	PairingCodeInvalid:   http.StatusUnauthorized,
	Forbidden:            http.StatusForbidden,
	NotApproved:          http.StatusForbidden,
	NodeDisabled:         http.StatusForbidden,
	NotFound:             http.StatusNotFound,
	UnknownTool:          http.StatusNotFound,
	UnknownNode:          http.StatusNotFound,
	Conflict:             http.StatusConflict,
	Expired:              http.StatusGone,
	RequestTooLarge:      http.StatusRequestEntityTooLarge,
	RateLimited:          http.StatusTooManyRequests,
	NodeBusy:             http.StatusTooManyRequests,
	Internal:             http.StatusInternalServerError,
	Failed:               http.StatusInternalServerError,
	ResultTooLarge:       http.StatusBadGateway,
	InvalidResult:        http.StatusBadGateway,
	OutcomeUnknown:       http.StatusBadGateway,
	ResultLost:           http.StatusBadGateway,
	FileCorrupt:          http.StatusBadGateway,
	DuplicateIdentity:    http.StatusBadGateway,
	VersionMismatch:      http.StatusBadGateway,
	PluginUnavailable:    http.StatusServiceUnavailable,
	Cancelled:            http.StatusServiceUnavailable,
	Unavailable:          http.StatusServiceUnavailable,
	NodeOffline:          http.StatusServiceUnavailable,
	ServerUnavailable:    http.StatusServiceUnavailable,
	QuotaExceeded:        http.StatusInsufficientStorage,
	DiskFull:             http.StatusInsufficientStorage,
}

// Status returns the HTTP status for code, or 0 for a code that a plugin or a node defined.
func Status(code Code) int { return statuses[code] }

// Body is the JSON of a failed HTTP request.
type Body struct {
	OK    bool   `json:"ok"`
	Error *Error `json:"error"`
}

// FromResponse returns the failure that resp reports. An answer in another
// form, such as a proxy's error page, is described by its status.
func FromResponse(resp *http.Response) error {
	var body Body
	if json.NewDecoder(io.LimitReader(resp.Body, 64<<10)).Decode(&body) == nil && body.Error != nil &&
		body.Error.Code != "" {
		return body.Error
	}
	return fmt.Errorf("the server answered %q, which is not a broker's answer; check the address and any proxy in "+
		"front of it", resp.Status)
}
