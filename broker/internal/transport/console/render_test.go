package console

import (
	"io/fs"
	"os"
	"reflect"
	"regexp"
	"testing"

	"github.com/pquerna/otp"

	"github.com/nexusd/nexusd/broker/internal/core/audit"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/routing/approval"
	"github.com/nexusd/nexusd/broker/internal/service/admin"
	"github.com/nexusd/nexusd/broker/internal/service/members"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
)

// addNames adds the exported fields and methods that a template can reach from a type.
func addNames(names map[string]bool, seen map[reflect.Type]bool, t reflect.Type) {
	if seen[t] {
		return
	}
	seen[t] = true
	for method := range reflect.PointerTo(t).Methods() {
		names[method.Name] = true
	}
	switch t.Kind() {
	case reflect.Pointer, reflect.Slice, reflect.Map:
		addNames(names, seen, t.Elem())
	case reflect.Struct:
		for _, field := range reflect.VisibleFields(t) {
			if field.IsExported() {
				names[field.Name] = true
				addNames(names, seen, field.Type)
			}
		}
	default:
	}
}

// submatches returns the first group of each match of pattern, in the files that glob names.
func submatches(t *testing.T, dir fs.FS, glob, pattern string) (found []string) {
	names, err := fs.Glob(dir, glob)
	if err != nil || len(names) == 0 {
		t.Fatalf("%s: no files: %v", glob, err)
	}
	for _, name := range names {
		content, err := fs.ReadFile(dir, name)
		if err != nil {
			t.Fatal(err)
		}
		for _, match := range regexp.MustCompile(pattern).FindAllSubmatch(content, -1) {
			found = append(found, string(match[1]))
		}
	}
	return found
}

// A template names a field only when its branch runs, and a map yields nothing for a wrong key. So a rename can break a
// page unnoticed. This test knows names only, and not which type has them.
func TestTemplatesUseOnlyNamesThatExist(t *testing.T) {
	names := map[string]bool{}
	seen := map[reflect.Type]bool{}
	for _, shown := range []any{
		view{}, activityRow{}, clientSetUp{}, nodeRequest{}, nodeList{}, nodePermission{}, object{}, state{},
		summaryRegion{}, skillFile{}, credential{}, scopeForm{}, snippet{}, settingsForm{}, toolPage{}, rejectedTool{},
		certificate{}, chart{}, admin.NewToken{}, admin.Pairing{}, approval.Call{}, audit.BrowseResult{},
		user.Summary{}, oauth.Request{}, pluginhost.Info{}, pluginhost.Offer{}, otp.Key{}, toolChange{},
		toolWarnings{}, previewedTool{}, admin.ToolPreview{}, admin.Job{}, approval.Allowance{},
		userPicker{}, roleChoice{}, admin.Invitation{}, admin.PluginChoice{}, user.LinkInfo{},
		user.SSOAccount{}, ssoRefusal{}, user.LoginRequest{}, members.Info{},
	} {
		addNames(names, seen, reflect.TypeOf(shown))
	}
	for _, key := range submatches(t, os.DirFS("."), "*.go", `"([A-Z]\w*)"[:\]]`) {
		names[key] = true
	}
	selector := regexp.MustCompile(`\.([A-Z]\w*)`)
	for _, glob := range []string{"pages/*.html", "pages/parts/*.html"} {
		for _, action := range submatches(t, files, glob, `(?s)\{\{(.*?)\}\}`) {
			for _, match := range selector.FindAllStringSubmatch(action, -1) {
				if !names[match[1]] {
					t.Errorf("nothing is named %s, in {{%s}}", match[1], action)
				}
			}
		}
	}
}

func TestABrowserIsNamedByItsMostSpecificMark(t *testing.T) {
	for userAgent, want := range map[string]string{
		"Mozilla/5.0 (Linux; Android 14) Chrome/130.0 Mobile Safari/537.36":  "Chrome on Android",
		"Mozilla/5.0 (Windows NT 10.0) Chrome/130.0 Safari/537.36 Edg/130.0": "Edge on Windows",
		"curl/8.5.0": "curl/8.5.0",
	} {
		if got := browserOf(userAgent); got != want {
			t.Errorf("%s: got %s", userAgent, got)
		}
	}
}

func TestEveryPageParses(t *testing.T) {
	for name, page := range templates() {
		if page.Lookup("title") == nil || page.Lookup("content") == nil {
			t.Errorf("%s lacks a title or content", name)
		}
	}
}
