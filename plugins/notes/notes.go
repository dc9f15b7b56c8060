// Package notes is the bundled plugin for private notes, which it stores only in
// encrypted form. docs/guides/notes.md is its manual.
//
// No error, log line, audit record, link or storage key of this package may hold a
// note's path or text. They name a note by its random id.
package notes

import (
	"context"
	"net/http"

	"github.com/nexusd/nexusd/sdk"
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
	IdentityFile string `json:"identity_file" jsonschema:"Absolute path of an age-keygen file outside the data directory. All notes are encrypted again to its first key."`
}

// New returns the plugin.
func New() *sdk.Plugin { return pluginOf(newVault()) }

func pluginOf(v *vault) *sdk.Plugin {
	p := sdk.New("notes")
	p.Description = "Private notes, encrypted with age."
	p.AddStandardPermission(permission, permissionDescription)
	p.AddNodePermission(permission, permissionDescription)
	configured := sdk.AddSettings(p, settings{})
	configured.Apply = v.configure
	configured.WarnWith(warnAboutKeyLoss)
	p.Start = func(context.Context) error {
		v.started.Store(true)
		return nil
	}
	p.Run = v.watchKey
	addCallbacks(p, v)
	addTool(p, v)
	p.Handle("POST /v1/notes/identity", sdk.JSON(v.revealIdentity), sdk.Owner)
	p.Handle("POST /v1/notes/import", sdk.JSON(v.importNote), sdk.Owner)
	p.Handle("POST /v1/notes/export", http.HandlerFunc(v.serveExport), sdk.Owner)
	addPages(p, v)
	return p
}
