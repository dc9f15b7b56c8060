package notes

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"

	"filippo.io/age"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/textutil"
)

const (
	maxIdentityFile = 64 << 10
	// labelLength is how much of a public key names it. A post-quantum one has 2,000 characters.
	labelLength = 32
	// One batch of rekey stays well within what storage takes, and delays other writers only briefly.
	rekeyNotes = 100
	rekeyBytes = 4 << 20
)

var labelPattern = textutil.NewRegexp(`^age1[a-z0-9]{28}$`)

// key is an age identity, with its public half.
type key struct {
	identity          age.Identity
	recipient         age.Recipient
	public, algorithm string
}

func (k key) label() string { return k.public[:labelLength] }

// parseKeys reads what age-keygen writes, and returns nil for anything else. age's own error could quote a secret.
func parseKeys(text string) (keys []key) {
	identities, _ := age.ParseIdentities(strings.NewReader(textutil.Normalize(text)))
	for _, identity := range identities {
		switch id := identity.(type) {
		case *age.X25519Identity:
			keys = append(keys, key{id, id.Recipient(), id.Recipient().String(), "age/X25519"})
		case *age.HybridIdentity:
			keys = append(keys, key{id, id.Recipient(), id.Recipient().String(), "age/MLKEM768-X25519"})
		}
	}
	return keys
}

// readIdentityFile keeps the file's path out of its errors, which a model may see.
func readIdentityFile(path string) ([]key, error) {
	var text []byte
	info, err := os.Stat(path) // opening a pipe would wait for ever
	if err == nil && (!info.Mode().IsRegular() || info.Size() > maxIdentityFile) {
		err = errors.New("it is not a regular file of a key's size")
	} else if err == nil {
		text, err = os.ReadFile(path)
	}
	if failure, ok := errors.AsType[*fs.PathError](err); ok {
		err = failure.Err
	}
	if err != nil {
		return nil, sdk.Errorf(codeIdentityInvalid, "The notes plugin's identity_file cannot be read: %v. "+
			"No note was changed. The file must be put in place, or the setting corrected.", err)
	}
	keys := parseKeys(string(text))
	if keys == nil {
		return nil, sdk.Errorf(codeIdentityInvalid, "The notes plugin's identity_file is not as age-keygen writes it: "+
			"lines of AGE-SECRET-KEY-..., with no passphrase. No note was changed.")
	}
	return keys, nil
}

func (k key) encrypt(plaintext []byte) ([]byte, error) {
	r, err := age.EncryptReader(bytes.NewReader(plaintext), k.recipient)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}

func (k key) decrypt(sealed []byte) ([]byte, error) {
	r, err := age.Decrypt(bytes.NewReader(sealed), k.identity)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}

// watchKey moves the notes to the external key whenever that may have changed, and at the
// start, which finishes a move that a crash cut short.
func (v *vault) watchKey(ctx context.Context) {
	for v.keyChanged.Wait(ctx) {
		if *v.identityFile.Load() == "" {
			continue
		}
		if moved, err := v.rekey(ctx); err != nil && ctx.Err() == nil && sdk.Code(err) != sdk.UnknownUser {
			sdk.Log(ctx).Error("the notes cannot be brought under the key of identity_file", "error", err.Error())
		} else if moved > 0 {
			sdk.Log(ctx).Info("notes were encrypted again, to the key of identity_file")
		}
	}
}

// rekey encrypts to the first key every note that is under another, and only then
// removes the stored key. Each note names its key, so it can stop anywhere.
//
// Notes are encrypted afresh because the database keeps old values for a while:
// a key that was merely wrapped again could be recovered, and would open later notes too.
func (v *vault) rekey(ctx context.Context) (moved int, err error) {
	for {
		var step change
		err := v.update(ctx, func(x *index) (_ change, err error) {
			step, err = rekeyStep(ctx, x)
			return step, err
		})
		if err != nil || len(step.ops) == 0 {
			return moved, err
		}
		moved += len(step.written)
	}
}

// reencrypt takes as many of notes as fit one batch. It fails for a lost text only when no other
// note is left, and so the old key stays until its user has dealt with that.
func reencrypt(ctx context.Context, notes []*note, to key) (c change, err error) {
	var lost error
	size := 0
	for _, old := range notes {
		document, err := old.document(ctx)
		if code := sdk.Code(err); code == codeBodyMissing || code == codeFailed { // these concern this note alone
			lost = err
			continue
		}
		if err != nil {
			return c, err
		}
		if err := c.write(old.id, to, old.metadata, document); err != nil {
			return c, err
		}
		size += len(document)
		if size >= rekeyBytes || len(c.written) == rekeyNotes {
			break
		}
	}
	if len(c.written) == 0 {
		return c, lost
	}
	return c, nil
}

// rekeyStep returns the next change that rekey has to make, which is empty at the end.
func rekeyStep(ctx context.Context, x *index) (change, error) {
	if c, err := saveReceiptSecrets(ctx, x); err != nil || len(c.ops) > 0 {
		return c, err
	}
	if remaining := x.underOldKeys(); len(remaining) > 0 {
		return reencrypt(ctx, remaining, x.keys()[0])
	}
	if !x.hasUnusedStoredKey() {
		return change{}, nil
	}
	if x.stored.public == x.external[0].public {
		sdk.Log(ctx).Warn("identity_file holds the key that was in the data directory, where copies of it may " +
			"linger; put a new key before it in the file")
	}
	c := change{ops: []sdk.Op{sdk.Delete(identityKey)}, altersKey: true}
	return c, sdk.Audit(ctx, "key.remove", x.stored.label())
}
