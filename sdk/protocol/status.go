package protocol

import "net/http"

// statuses has the codes of the broker and of the contract.
var statuses = map[string]int{
	InvalidArgument:        http.StatusBadRequest,
	ConfirmationRequired:   http.StatusBadRequest,
	Unauthorized:           http.StatusUnauthorized,
	"PAIRING_CODE_INVALID": http.StatusUnauthorized,
	Forbidden:              http.StatusForbidden,
	"NOT_APPROVED":         http.StatusForbidden,
	"NODE_DISABLED":        http.StatusForbidden,
	NotFound:               http.StatusNotFound,
	UnknownTool:            http.StatusNotFound,
	"UNKNOWN_NODE":         http.StatusNotFound,
	Conflict:               http.StatusConflict,
	"EXPIRED":              http.StatusGone,
	RequestTooLarge:        http.StatusRequestEntityTooLarge,
	"RATE_LIMITED":         http.StatusTooManyRequests,
	"NODE_BUSY":            http.StatusTooManyRequests,
	Internal:               http.StatusInternalServerError,
	Failed:                 http.StatusInternalServerError,
	ResultTooLarge:         http.StatusBadGateway,
	InvalidResult:          http.StatusBadGateway,
	OutcomeUnknown:         http.StatusBadGateway,
	"RESULT_LOST":          http.StatusBadGateway,
	"FILE_CORRUPT":         http.StatusBadGateway,
	"DUPLICATE_IDENTITY":   http.StatusBadGateway,
	"VERSION_MISMATCH":     http.StatusBadGateway,
	Unavailable:            http.StatusServiceUnavailable,
	Cancelled:              http.StatusServiceUnavailable,
	"UNAVAILABLE":          http.StatusServiceUnavailable,
	"NODE_OFFLINE":         http.StatusServiceUnavailable,
	"SERVER_UNAVAILABLE":   http.StatusServiceUnavailable,
	QuotaExceeded:          http.StatusInsufficientStorage,
	DiskFull:               http.StatusInsufficientStorage,
}

// Status returns the HTTP status that stands for a code, or 0 for a code that a plugin or a node made up.
func Status(code string) int { return statuses[code] }
