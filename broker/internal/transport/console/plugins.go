package console

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"html/template"
	"io"
	"maps"
	"mime"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/nexusd/nexusd/broker/internal/core/catalog"
	"github.com/nexusd/nexusd/broker/internal/core/user"
	"github.com/nexusd/nexusd/broker/internal/platform/web"
	"github.com/nexusd/nexusd/broker/internal/service/pluginhost"
	"github.com/nexusd/nexusd/internal/fault"
	"github.com/nexusd/nexusd/internal/mcp"
	"github.com/nexusd/nexusd/sdk/protocol"
)

func showPlugins(r *request) error {
	plugins, err := r.admin.Plugins()
	guards, guardsErr := r.admin.Guards()
	if err := cmp.Or(err, guardsErr); err != nil {
		return err
	}
	return r.show("plugins.html", map[string]any{"Plugins": plugins, "Guards": guards})
}

const shownLogLines = 100

func showPlugin(r *request) error {
	info, err := r.admin.Plugin(r.PathValue("plugin"))
	if err != nil {
		return err
	}
	settings, err := r.settingsForm(info.Name)
	if err != nil {
		return err
	}
	log, err := r.admin.PluginLog(info.Name, 0, shownLogLines)
	if err != nil && r.Administers() { // others get the page without it
		return err
	}
	return r.show("plugin.html", map[string]any{"Plugin": info, "Settings": settings, "Log": log.Lines})
}

func controlPlugin(r *request) error {
	action := r.PostFormValue("do")
	notice := map[string]string{
		"restart": "A new process has taken over.", "enable": "The plugin is enabled.",
		"disable": "The plugin is disabled, and keeps its data.",
	}[action]
	_, err := r.admin.ControlPlugin(r.Context(), r.PathValue("plugin"), action)
	return r.reload(err, notice)
}

func removePlugin(r *request) error {
	err := r.admin.RemovePlugin(r.Context(), r.PathValue("plugin"), false)
	return r.finish(err, pluginsPath, "The plugin is removed. Its data waits for the next install.")
}

// settingsAction is the "do" of a plugin's settings, which on the plugin's own page is kept from it.
const settingsAction = "nexus-settings"

// testAction is the "do" that tries those settings, and saves nothing.
const testAction = "nexus-settings-test"

var acronyms = strings.NewReplacer(" api ", " API ", " url ", " URL ", " id ", " ID ")

// storedFields has a plugin's settings as they are, but for secrets.
func (r *request) storedFields(plugin string) ([]field, error) {
	settings, err := r.admin.Settings(plugin)
	fields := fieldsOf(mcp.AsObject(settings.Schema))
	for i := range fields {
		f := &fields[i]
		f.Label = strings.TrimSuffix(sentence(acronyms.Replace(" "+strings.ReplaceAll(f.Name, "_", " ")+" ")), ".")
		f.IsSet, f.Secret = settings.Secrets[f.Name]
		f.Value = f.shown(settings.Values[f.Name])
		f.Required = false
		f.OneLine = f.Kind == "text" && !strings.ContainsAny(f.Value+f.Hint, "\r\n")
	}
	return fields, err
}

type settingsForm struct {
	Fields []field
	// Confirmation is the value of the box that overrides the plugin's warning, if there is one.
	Confirmation       string
	Testable, ReadOnly bool
}

// settingsForm keeps what a refused form had. It is nil for a plugin without settings.
func (r *request) settingsForm(plugin string) (*settingsForm, error) {
	fields, err := r.storedFields(plugin)
	if err != nil || len(fields) == 0 {
		return nil, err
	}
	for i, f := range fields {
		if !f.Secret {
			fields[i].Value = plainLines(r.Submitted(f.Input(), f.Value))
			fields[i].Was = r.Was(f.Input(), f.Value)
		}
	}
	form := &settingsForm{Fields: fields, Testable: r.admin.TestsSettings(plugin), ReadOnly: !r.Administers()}
	if fault.Is(r.problem, fault.ConfirmationRequired) {
		form.Confirmation = r.digestOf(fields)
	}
	return form, nil
}

// digestOf ties a confirmation to the values that were warned of, so that it covers no later edit.
func (r *request) digestOf(fields []field) string {
	digest := sha256.New()
	for _, f := range fields {
		if !f.Secret {
			fmt.Fprintf(digest, "%q", f.typed(r.PostForm))
		}
	}
	return fmt.Sprintf("%.8x", digest.Sum(nil))
}

// editedSettings has only what was edited, so that the rest keeps following its default. An emptied field is reset.
func (r *request) editedSettings(plugin string) (changes map[string]mcp.Raw, fields []field, err error) {
	fields, err = r.storedFields(plugin)
	if err != nil {
		return nil, nil, err
	}
	changes = map[string]mcp.Raw{}
	for _, f := range fields {
		value, err := f.read(r.PostForm)
		edited := f.typed(r.PostForm) != r.Was(f.Input(), f.Value) || r.Checked("forget", f.Name)
		switch {
		case err != nil:
			return nil, nil, err
		case !edited || !r.PostForm.Has(f.Input()):
		case value == nil:
			changes[f.Name] = mcp.Raw("null")
		default:
			changes[f.Name] = value
		}
	}
	err = r.admit(&changes)
	return changes, fields, err
}

func (r *request) confirms(fields []field) bool { return r.Checked("confirmed", r.digestOf(fields)) }

func (r *request) saveSettings(plugin string) error {
	changes, fields, err := r.editedSettings(plugin)
	if err != nil || len(changes) == 0 {
		return r.reload(err, "Nothing was different.")
	}
	err = r.admin.ChangeSettings(r.Context(), plugin, changes, r.confirms(fields))
	return r.reload(atSetting(err, fields), "The settings are saved, and in effect.")
}

// testSettings answers with a page of its own, from which the script takes the result. The form stays as it is, with
// any secret that was typed.
func (r *request) testSettings(plugin string) error {
	changes, fields, err := r.editedSettings(plugin)
	var report string
	if err == nil {
		report, err = r.admin.TestSettings(r.Context(), plugin, changes, r.confirms(fields))
	}
	if err == nil && len(changes) > 0 {
		report += " These settings are not saved yet."
	}
	return r.withProblem(err).showAs(http.StatusOK, "tested.html", report)
}

const (
	maxFragment = 32 << 20
	// settingsMark is where a page wants the form of its plugin's settings.
	settingsMark = "<nexus-settings></nexus-settings>"
)

// ServePluginPage shows a plugin's answer in the console's frame.
func (c *Console) ServePluginPage(w http.ResponseWriter, httpRequest *http.Request, page pluginhost.Page) {
	c.handle(signedIn(func(r *request) error {
		if r.PostFormValue("do") == testAction {
			return r.testSettings(page.Plugin)
		}
		if r.PostFormValue("do") != settingsAction {
			return showPluginPage(r, page)
		}
		if err := r.saveSettings(page.Plugin); err != nil {
			return showPluginPage(r.withProblem(err), page)
		}
		return nil
	}))(w, httpRequest)
}

func showPluginPage(r *request, page pluginhost.Page) error {
	if r.pluginUnchanged(page) {
		return nil
	}
	ctx := r.Context()
	// A form may be slow, and a region may long-poll.
	if r.Method != http.MethodPost && !r.isFragment() && r.Query("wait") == "" {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, r.console.Timeout)
		defer cancel()
	}
	got, err := r.fetchPluginPage(ctx, page)
	if got.downloading {
		return nil
	}
	// The plugin may see the deadline first, and answer with its own error.
	failed := err != nil || got.status >= http.StatusBadRequest
	if deadline, limited := ctx.Deadline(); failed && limited && time.Until(deadline) < r.console.Timeout/100 {
		r.version = "" // the script would wait for the plugin, unasked
		return r.showAs(http.StatusGatewayTimeout, "slow.html",
			map[string]any{"Plugin": page.Plugin, "Timeout": r.console.Timeout})
	}
	if fault.Is(err, fault.PluginUnavailable) && r.Method != http.MethodPost {
		r.version = ""                         // what the script shows stays, for when the plugin is back
		info, _ := r.admin.Plugin(page.Plugin) // one that is gone has nothing to say, and a member is told no more
		info.Name = page.Plugin
		return r.showAs(http.StatusServiceUnavailable, "stopped.html", info)
	}
	if err != nil {
		return err
	}
	kind, _, _ := mime.ParseMediaType(got.header.Get("Content-Type"))
	var failure fault.Body
	switch {
	case r.problem != nil && got.status != http.StatusOK:
		return r.problem
	case got.status/100 == 3:
		notice, _ := url.QueryUnescape(got.header.Get(protocol.NoticeHeader)) // a damaged one is left out
		return r.finish(nil, got.header.Get("Location"), catalog.Clip(notice, 1000))
	case kind == "text/html":
	case json.Unmarshal(got.body.Bytes(), &failure) == nil && failure.Error != nil:
		return r.refusePluginForm(page, failure.Error)
	case got.status == http.StatusNotFound:
		return errNoPage
	default:
		return fault.New(fault.InvalidResult, "The answer is no page of HTML, and has the status %d.", got.status)
	}
	before, after, wantsSettings := strings.Cut(got.body.String(), settingsMark)
	//nolint:gosec // a plugin is a trusted program
	data := map[string]any{"Before": template.HTML(before), "After": template.HTML(after)}
	if wantsSettings && r.Inspects() {
		if data["Settings"], err = r.settingsForm(page.Plugin); err != nil {
			return err
		}
	}
	return r.showAs(got.status, "pluginpage.html", data)
}

// refusePluginForm shows the page of a form that its plugin has answered with a bare error, so that the script can put
// back what was typed. Without such a page it returns the error.
func (r *request) refusePluginForm(page pluginhost.Page, refusal error) error {
	if r.Method != http.MethodPost || r.isFragment() {
		return refusal
	}
	if showPluginPage(r.withProblem(refusal), page) != nil {
		return refusal
	}
	return nil
}

func (r *request) fetchPluginPage(ctx context.Context, page pluginhost.Page) (got *recorder, err error) {
	form := maps.Clone(r.PostForm)
	form.Del(user.CSRFField)
	out := r.Clone(ctx)
	if r.problem != nil { // the form is refused already
		out.Method = http.MethodGet
		clear(form)
	}
	body := form.Encode()
	out.Body = io.NopCloser(strings.NewReader(body))
	out.ContentLength = int64(len(body))
	out.ProtoMajor = 0 // the answer does not go to the browser's connection
	got = &recorder{request: r, header: http.Header{}, status: http.StatusOK}
	defer func() {
		// This is how a relay says that the answer broke off.
		cause := recover()
		switch {
		case cause == nil:
		case cause != http.ErrAbortHandler || got.downloading: //nolint:errorlint // it is never wrapped
			panic(cause)
		case got.overflowed:
			err = fault.New(fault.ResultTooLarge,
				"The page of the plugin %s is over %d MiB.", page.Plugin, maxFragment>>20)
		default:
			err = fault.New(fault.PluginUnavailable, "The plugin %s stopped in the middle of its page.", page.Plugin)
		}
	}()
	return got, r.admin.ServePage(got, out, page)
}

// recorder keeps a plugin's answer, up to maxFragment. A download goes on to the browser instead.
type recorder struct {
	request                 *request
	header                  http.Header
	status                  int
	body                    bytes.Buffer
	overflowed, downloading bool
}

func (rec *recorder) Header() http.Header { return rec.header }
func (rec *recorder) Flush()              {}

func (rec *recorder) WriteHeader(status int) {
	rec.status = status
	if rec.downloading = isDownload(status, rec.header); rec.downloading {
		rec.request.startDownload(rec.header)
	}
}

func (rec *recorder) Write(p []byte) (int, error) {
	if rec.downloading {
		return len(p), web.Flush(rec.request.w, rec.request.Request, p)
	}
	rec.overflowed = rec.body.Len()+len(p) > maxFragment
	if rec.overflowed {
		return 0, io.ErrShortWrite
	}
	return rec.body.Write(p)
}
