package sdk

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/internal/fault"
)

// JSON returns a route's handler that reads In from the body, if there is one, and
// answers with Out, or as WriteError does.
func JSON[In, Out any](handler func(context.Context, In) (Out, error)) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if in, err := readJSON[In](r); err != nil {
			WriteError(w, err)
		} else if out, err := handler(r.Context(), in); err != nil {
			WriteError(w, err)
		} else {
			writeJSON(w, http.StatusOK, &out)
		}
	})
}

func readJSON[In any](r *http.Request) (in In, err error) {
	if err := json.NewDecoder(r.Body).Decode(&in); err != nil && !errors.Is(err, io.EOF) {
		return in, Invalidf(
			"The request's JSON is not what this route takes: %s.", strings.TrimPrefix(err.Error(), "json: "))
	}
	return in, nil
}

// Status returns the HTTP status that stands for err, as the broker's own routes do.
// A code of the plugin's own gets 400.
func Status(err error) int { return cmp.Or(fault.Status(fault.Code(Code(err))), http.StatusBadRequest) }

// WriteError answers in the form of the broker's own failures.
func WriteError(w http.ResponseWriter, err error) { writeError(w, err, nil) }

func writeError(w http.ResponseWriter, err error, own map[string]int) {
	failure := coded(err)
	writeJSON(w, cmp.Or(own[Code(err)], Status(err)),
		map[string]any{"ok": false, "error": map[string]string{"code": Code(err), "message": failure.Message}})
}

func writeJSON(w http.ResponseWriter, status int, value any) {
	body, err := marshal(value)
	if err != nil {
		WriteError(w, err)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '\n')) // the client has left
}
