package notes

import (
	"archive/tar"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"filippo.io/age"

	"github.com/nexusd/nexusd/sdk"
)

const (
	maxRecipients = 32
	// exportedKey is there from an export to the stored key until its user is shown that key.
	exportedKey = "exported"
)

// ExportRequest names the keys that can open an export.
type ExportRequest struct {
	Recipients []string `json:"recipients"`
}

// prepareExport checks and audits an export. That is encrypted to the notes' own key if publicKeys is empty.
func (v *vault) prepareExport(ctx context.Context, publicKeys []string) ([]*note, []age.Recipient, error) {
	recipients, err := parseRecipients(publicKeys)
	if err != nil {
		return nil, nil, err
	}
	if len(recipients) == 0 {
		k, _, err := v.ensureKey(ctx)
		if err != nil {
			return nil, nil, err
		}
		recipients = []age.Recipient{k.recipient}
		publicKeys = []string{k.public}
		if *v.identityFile.Load() == "" {
			updateExported(ctx, sdk.Put(exportedKey, nil))
		}
	}
	x, err := v.open(ctx)
	if err != nil {
		return nil, nil, err
	}
	notes := x.sorted()
	// Once the answer has begun, it can no longer say what is wrong.
	if missing, err := missingDocuments(ctx, notes); err != nil || len(missing) > 0 {
		return nil, nil, cmp.Or(err, sdk.Errorf(codeBodyMissing,
			"Some notes have lost their text, and the action status names them. Restore a backup, or delete them."))
	}
	for _, public := range publicKeys {
		subject := fmt.Sprintf("%d notes to %.*s", len(notes), labelLength, oneLine(public))
		if err := sdk.Audit(ctx, "export", subject); err != nil {
			return nil, nil, err
		}
	}
	return notes, recipients, nil
}

// parseRecipients quotes none of them, since one may be a secret key given by mistake.
func parseRecipients(publicKeys []string) (recipients []age.Recipient, err error) {
	if len(publicKeys) > maxRecipients {
		return nil, sdk.Errorf(codeRecipientInvalid, "An export may have %d recipients.", maxRecipients)
	}
	for i, public := range publicKeys {
		parsed, err := age.ParseRecipients(strings.NewReader(oneLine(public)))
		if err != nil {
			return nil, sdk.Errorf(codeRecipientInvalid,
				`Recipient %d is not an age public key. That starts with age1, and "age-keygen -y" prints it.`, i+1)
		}
		recipients = append(recipients, parsed...)
	}
	if len(recipients) > 1 {
		// age refuses some mixtures, and that must be known before the answer begins.
		if _, err := age.Encrypt(io.Discard, recipients...); err != nil {
			return nil, sdk.Errorf(codeRecipientInvalid, "These recipients cannot share one file: %v.", err)
		}
	}
	return recipients, nil
}

// writeExport streams an age-encrypted tar, one note at a time. After an error the file has no end, so age refuses it.
func (v *vault) writeExport(ctx context.Context, w io.Writer, notes []*note, recipients []age.Recipient) error {
	encrypted, err := age.Encrypt(w, recipients...)
	if err != nil {
		return err
	}
	archive := tar.NewWriter(encrypted)
	for _, n := range notes {
		document, err := n.document(ctx)
		if sdk.Code(err) == sdk.Conflict {
			n, document, err = v.fetch(ctx, n.Path)
		}
		if sdk.Code(err) == codeNotFound { // deleted meanwhile
			continue
		}
		if err != nil {
			return err
		}
		header := &tar.Header{
			Typeflag: tar.TypeReg, Name: n.Path, Size: int64(len(document)), Mode: 0o600, ModTime: n.UpdatedAt,
			Format: tar.FormatPAX,
		}
		if archive.WriteHeader(header) != nil { // its error may quote the path
			return sdk.Errorf(codeFailed, "%s could not be added to the archive.", n.id)
		}
		if _, err := archive.Write(document); err != nil {
			return err
		}
	}
	if err := archive.Close(); err != nil {
		return err
	}
	return encrypted.Close()
}

// Identity is the notes' own key.
type Identity struct {
	Identity  string `json:"identity"`
	Recipient string `json:"recipient"`
}

// revealIdentity hands out only the plugin's own key. Otherwise the API token,
// which can also set identity_file, could fetch any age key of the host.
func (v *vault) revealIdentity(ctx context.Context, _ struct{}) (Identity, error) {
	external := sdk.Errorf(sdk.Conflict,
		"The notes' key is in the file that the setting identity_file names. Read it there.")
	if *v.identityFile.Load() != "" {
		return Identity{}, external
	}
	if _, _, err := v.ensureKey(ctx); err != nil {
		return Identity{}, err
	}
	k, secret, err := loadStoredKey(ctx)
	if k == nil { // without an error, the setting has just changed
		return Identity{}, cmp.Or(err, external)
	}
	if err := sdk.Audit(ctx, "key.reveal", k.label()); err != nil {
		return Identity{}, err
	}
	updateExported(ctx, sdk.Delete(exportedKey))
	return Identity{secret, k.public}, nil
}

// updateExported puts or deletes exportedKey. It must not stop an export, which may be wanted because storage is full.
func updateExported(ctx context.Context, op sdk.Op) {
	if _, err := sdk.Apply(ctx, op); err != nil {
		sdk.Log(ctx).Warn("cannot record whether an export needs the stored key", "error", err.Error())
	}
}

// warnAboutKeyLoss warns if switching to an external key would delete the only key that opens an export.
func warnAboutKeyLoss(ctx context.Context, current, next settings) (string, error) {
	if current.IdentityFile != "" || next.IdentityFile == "" {
		return "", nil
	}
	exported, err := getOptional(sdk.ForUser(ctx, sdk.FirstUser), exportedKey)
	if sdk.Code(err) == sdk.UnknownUser {
		return "", nil
	}
	if err != nil || exported.Version == 0 {
		return "", err
	}
	return `This deletes the stored key, which an earlier export needs. ` +
		`Save it first: "nexusd notes identity" prints it.`, nil
}

func (v *vault) serveExport(w http.ResponseWriter, r *http.Request) {
	var request ExportRequest
	// A misspelt field must not fall back to the notes' own key.
	decoder := json.NewDecoder(r.Body)
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&request); err != nil && !errors.Is(err, io.EOF) {
		sdk.WriteError(w, sdk.Invalidf(`The body must be empty, or {"recipients": ["age1..."]}.`))
		return
	}
	ctx := r.Context()
	notes, recipients, err := v.prepareExport(ctx, request.Recipients)
	if err != nil {
		sdk.WriteError(w, err)
		return
	}
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("Cache-Control", "no-store")
	if err := v.writeExport(ctx, w, notes, recipients); err != nil {
		sdk.Log(ctx).Error("an export was cut short", "error", err.Error())
		panic(http.ErrAbortHandler)
	}
}
