package chat

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/nexusd/nexusd/sdk"
	"github.com/nexusd/nexusd/sdk/secrets"
)

// A value shorter than distinctive turns up inside other words by chance.
const distinctive = 8

// checkForSecrets refuses, and audits, a text that holds an agent key, or a vault value that its sender may use.
// A refusal for any other value would confirm a guess at it.
func checkForSecrets(ctx context.Context, from Member, text string) error {
	refuse := func(subject, what string) error {
		return cmp.Or(sdk.Audit(ctx, "message.refuse", subject), sdk.Errorf(SecretInMessage,
			"The message contains %s, so it was neither sent nor stored. Take that out, and send it again.", what))
	}
	squeezed := squeeze(text)
	if found, err := holdsKey(ctx, text, squeezed); err != nil {
		return err
	} else if found {
		return refuse("an agent key", "an agent key")
	}
	for record, err := range scan[secretRecord](ctx, vaultPrefix) {
		switch {
		case err != nil:
			return err
		case record.allows(from) && holds(text, squeezed, strings.TrimSpace(record.Value)):
			return refuse(record.Name, fmt.Sprintf("the value of the vault key %q", record.Name))
		}
	}
	return nil
}

// holdsKey goes by format, because the broker keeps only hashes. So it finds revoked keys too.
func holdsKey(ctx context.Context, text, squeezed string) (bool, error) {
	if secrets.PluginCredential.MatchString(text) {
		return true, nil
	}
	// Without its spaces, prose about keys has their form too, so the broker must know these.
	const mostAsked = 16
	for _, candidate := range secrets.PluginCredential.FindAllString(squeezed, mostAsked) {
		if _, err := sdk.CheckCredential(ctx, keyKind, strings.ToLower(candidate)); sdk.Code(err) != sdk.NotFound {
			return err == nil, err
		}
	}
	return false, nil
}

// squeeze removes white space, which wrapping and indenting put into a value.
func squeeze(text string) string { return strings.Join(strings.Fields(text), "") }

func holds(text, squeezed, value string) bool {
	if len(squeeze(value)) < distinctive {
		return strings.Contains(text, value) &&
			regexp.MustCompile(`(^|[^\pL\pN])`+regexp.QuoteMeta(value)+`($|[^\pL\pN])`).MatchString(text)
	}
	return slices.ContainsFunc(spellings(value), func(spelling string) bool {
		return strings.Contains(squeezed, squeeze(spelling))
	})
}

// spellings are the forms in which programs print a value.
func spellings(value string) []string {
	unquoted := func(quoted string) string { return quoted[1 : len(quoted)-1] }
	forms := []string{
		value, unquoted(strconv.Quote(value)), unquoted(string(encode(value))), url.QueryEscape(value),
		url.PathEscape(value), hex.EncodeToString([]byte(value)),
	}
	// Inside a longer text, as in Basic authentication, Base64 depends on where the value starts.
	for skip := range 3 {
		whole := []byte(value[skip : skip+(len(value)-skip)/3*3])
		forms = append(forms, base64.StdEncoding.EncodeToString(whole), base64.URLEncoding.EncodeToString(whole))
	}
	slices.Sort(forms)
	return slices.Compact(forms)
}
