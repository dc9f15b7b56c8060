package notes

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"

	"github.com/nexusd/nexusd/sdk"
)

// The bodies of the owner's routes.
type (
	// Identity is the notes' own key.
	Identity = identity
	// ImportRequest offers one note.
	ImportRequest = importRequest
	// ImportAnswer says what became of it.
	ImportAnswer = importAnswer
	// ExportRequest names the keys that are to open an export.
	ExportRequest struct {
		Recipients []string `json:"recipients"`
	}
)

func addRoutes(p *sdk.Plugin, v *vault) {
	p.Handle("POST /v1/notes/identity", sdk.JSON(func(ctx context.Context, _ struct{}) (identity, error) {
		return v.revealIdentity(ctx)
	}), sdk.Owner)
	p.Handle("POST /v1/notes/import", sdk.JSON(v.importNote), sdk.Owner)
	p.Handle("POST /v1/notes/export", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		serveExport(w, r, v)
	}), sdk.Owner)
}

func serveExport(w http.ResponseWriter, r *http.Request, v *vault) {
	var request ExportRequest
	// A misspelt field must not pass for a wish for the notes' own key.
	decoder := json.NewDecoder(r.Body)
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&request); err != nil && !errors.Is(err, io.EOF) {
		sdk.WriteError(w, sdk.Invalidf(`The body must be empty, or {"recipients": ["age1..."]}.`))
		return
	}
	ctx := r.Context()
	prepared, err := v.prepareExport(ctx, request.Recipients)
	if err != nil {
		sdk.WriteError(w, err)
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Cache-Control", "no-store")
	if err := prepared.writeTo(ctx, w); err != nil {
		sdk.Log(ctx).Error("an export was cut short", "error", err.Error())
		panic(http.ErrAbortHandler)
	}
}
