// Package notes is the bundled plugin for each user's private notes, which it stores only in
// encrypted form. docs/guides/notes.md is its manual.
//
// No error, log line, audit record, link or storage key of this package may hold a
// note's path or text. They name a note by its random id.
package notes

import (
	"context"
	"io"
	"net/http"
	"strings"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	toolName              = "private_note_manage"
	permission            = "private"
	permissionDescription = "Search, read, write and delete private notes."

	codeUnconfirmed        = "CONFIRMATION_REQUIRED"
	codeMissingQuery       = "MISSING_QUERY"
	codeInvalidQuery       = "INVALID_QUERY"
	codeMissingContent     = "MISSING_CONTENT"
	codeMissingPath        = "MISSING_PATH"
	codeInvalidPath        = "INVALID_PRIVATE_NOTE_PATH"
	codeInvalidStatus      = "INVALID_PRIVATE_NOTE_STATUS_ACTION"
	codeInvalidMaintenance = "INVALID_PRIVATE_NOTE_MAINTENANCE_ACTION"
	codeExists             = "PRIVATE_NOTE_EXISTS"
	codeChanged            = "PRIVATE_NOTE_CHANGED"
	codeNotFound           = "PRIVATE_NOTE_NOT_FOUND"
	codeBodyMissing        = "PRIVATE_NOTE_ENCRYPTED_MISSING"
	codeMetadataInvalid    = "PRIVATE_NOTE_METADATA_INVALID"
	codeMetadataTooLarge   = "PRIVATE_NOTE_METADATA_TOO_LARGE"
	codeFailed             = "PRIVATE_NOTE_OPERATION_FAILED"
	codeRecipientInvalid   = "PRIVATE_NOTES_AGE_RECIPIENT_INVALID"
	codeIdentityInvalid    = "PRIVATE_NOTES_AGE_IDENTITY_INVALID"
)

type settings struct {
	IdentityFile string `json:"identity_file" first_user:"true" jsonschema:"Absolute path of an age-keygen file outside the data directory. The first user's notes are encrypted again to its first key."`
}

// New returns the plugin.
func New() *sdk.Plugin { return pluginOf(newVaults()) }

func pluginOf(all *vaults) *sdk.Plugin {
	p := sdk.New("notes")
	p.Description = "Private notes, encrypted with age."
	p.PerUser = true
	p.AddStandardPermission(permission, permissionDescription)
	p.AddNodePermission(permission, permissionDescription)
	configured := sdk.AddSettings(p, settings{})
	configured.Apply = all.configure
	configured.WarnWith(warnAboutKeyLoss)
	p.Start = func(context.Context) error {
		all.started.Store(true)
		return nil
	}
	p.Run = all.run
	addCallbacks(p, all)
	addTool(p, all)
	addRoutes(p, all)
	addCommands(p, all)
	addPages(p, all)
	return p
}

// ImportPath takes a user's POST of an ImportRequest.
const ImportPath = "/v1/notes/import"

func addRoutes(p *sdk.Plugin, all *vaults) {
	sdk.AddOperation[sdk.None, Identity](p, sdk.Operation{
		Pattern: "POST /v1/notes/identity", ID: "revealNotesIdentity", Summary: "Reveal the notes' own age key",
		Members: true,
	}, sdk.JSON(own(all, (*vault).revealIdentity)))
	sdk.AddOperation[ImportRequest, ImportAnswer](p, sdk.Operation{
		Pattern: "POST " + ImportPath, ID: "importNote", Summary: "Import one note",
		Required: []string{"path", "content"}, Members: true,
	}, sdk.JSON(own(all, (*vault).importNote)))
	sdk.AddOperation[ExportRequest, io.Reader](p, sdk.Operation{
		Pattern: "POST /v1/notes/export", ID: "exportNotes", Summary: "Export all notes, encrypted", Members: true,
	}, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { all.of(r.Context()).serveExport(w, r) }))
}

const toolDescription = "Encrypted private notes, only for passwords, keys and other secrets, or on request. " +
	"search sees title, summary, tags and path, not content: keep secrets out of those. " +
	"write and delete need confirmed; set it only if the user asked."

var actions = []string{"search", "read", "write", "delete", "status", "maintain"}

type input struct {
	Action            string   `json:"action"`
	Query             string   `json:"query,omitempty"`
	MaxResults        int      `json:"max_results,omitempty"`
	Path              string   `json:"path,omitempty" jsonschema:"such as notes/services/router.md; write can make it from title"`
	MaxBytes          int      `json:"max_bytes,omitempty"`
	Content           string   `json:"content,omitempty"`
	Title             string   `json:"title,omitempty"`
	Category          string   `json:"category,omitempty"`
	Summary           string   `json:"summary,omitempty"`
	Tags              []string `json:"tags,omitempty"`
	Overwrite         bool     `json:"overwrite,omitempty"`
	Confirmed         bool     `json:"confirmed,omitempty"`
	StatusAction      string   `json:"status_action,omitempty" jsonschema:"check or list"`
	Offset            int      `json:"offset,omitempty"`
	MaintenanceAction string   `json:"maintenance_action,omitempty" jsonschema:"init or sync-encrypted"`
	// seen, unless zero, is the stamp that the editor was opened at, which must still be the note's.
	seen uint64
}

// OnlyReads lets a read-only token use these actions.
func (in input) OnlyReads() bool {
	return in.Action == "search" || in.Action == "read" || in.Action == "status"
}

func addTool(p *sdk.Plugin, all *vaults) {
	sdk.AddTool(p, sdk.Tool{
		Name: toolName, Description: toolDescription, Permission: permission, Local: true,
		Lenient: true, AtOnce: 4, // each has many copies of a note, which may be 1 MiB
		// The vault checks status_action and maintenance_action, which have error codes of their own.
		Choices: map[string][]string{"action": actions},
	}, own(all, (*vault).runAction))
}

// envelope starts every result.
type envelope struct {
	Action   string `json:"action"`
	Store    string `json:"private_note_store"`
	Endpoint string `json:"recall_endpoint"`
	Root     string `json:"root"`
}

func envelopeOf(ctx context.Context, action string) envelope {
	return envelope{action, "Nexusd Private Notes", sdk.PublicURL(ctx), "private-notes"}
}

func (v *vault) runAction(ctx context.Context, in input) (any, error) {
	switch in.Action {
	case "search":
		return v.search(ctx, in.Query, in.MaxResults)
	case "read":
		return v.read(ctx, in.Path, in.MaxBytes)
	case "write":
		return v.write(ctx, in)
	case "delete":
		return v.delete(ctx, in.Path, in.Confirmed)
	case "status":
		return v.status(ctx, in.StatusAction, in.Offset)
	default: // the schema leaves only maintain
		return v.maintain(ctx, in.MaintenanceAction)
	}
}

var callbackStatuses = map[string]int{
	codeNotFound: http.StatusNotFound, codeExists: http.StatusConflict, codeFailed: http.StatusInternalServerError,
	codeBodyMissing: http.StatusInternalServerError, codeIdentityInvalid: http.StatusServiceUnavailable,
}

// addCallbacks translates the requests of AgentDock nodes. docs/reference/callbacks.md lists them.
func addCallbacks(p *sdk.Plugin, all *vaults) {
	for _, action := range actions {
		serve := func(r *http.Request, in input) (any, error) {
			if err := sdk.RequireOfNode(r.Context(), permission, "use private notes"); err != nil {
				return nil, err
			}
			// Here the path names the action, and "action" its variant.
			in.Action, in.StatusAction, in.MaintenanceAction = action, in.Action, in.Action
			out, err := all.of(r.Context()).runAction(r.Context(), in)
			if err != nil {
				return nil, err
			}
			return cutForNode(out, max(in.Offset, 0)), nil
		}
		path := "/v1/private-notes/" + strings.Replace(action, "maintain", "maintenance", 1)
		p.Handle("POST "+path, sdk.Callback(callbackStatuses, serve), sdk.AgentDockNodes)
	}
}

// cutForNode shortens the results that can outgrow what a node reads.
func cutForNode(out any, offset int) any {
	switch whole := out.(type) {
	case noteContent:
		return sdk.CutForNode(len(whole.Content), func(n int) any {
			cut := whole
			cut.Content = textutil.Truncate(whole.Content, n)
			cut.Truncated = whole.Truncated || n < len(whole.Content)
			return cut
		})
	case searchHits:
		return sdk.CutForNode(whole.Count, func(n int) any {
			cut := whole
			cut.Results, cut.Count = whole.Results[:n], n
			return cut
		})
	case report:
		if whole.notePage != nil {
			return sdk.CutForNode(whole.Count, func(n int) any {
				cut := whole
				if n < whole.Count {
					cut.notePage = &notePage{whole.Notes[:n], n, offset + n}
				}
				return cut
			})
		}
	}
	return out
}
