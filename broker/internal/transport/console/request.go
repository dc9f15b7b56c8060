package console

import (
	"errors"
	"net/http"
	"net/url"
	"slices"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/nexusd/nexusd/broker/internal/core/owner"
	"github.com/nexusd/nexusd/broker/internal/transport/oauth"
	"github.com/nexusd/nexusd/internal/fault"
)

const (
	maxAnonymousForm, formTimeout = 64 << 10, time.Minute
	// fragmentHeader marks the script's requests, whose pages are not shown whole.
	fragmentHeader = "X-Console-Part"
)

// visit is one request for a page.
type request struct {
	*http.Request
	w       http.ResponseWriter
	console *Console
	// SignIn is nil on the pages that lead to one.
	SignIn *owner.SignIn
	// problem is shown above the page.
	problem error
}

// open shows the error of serve as a page.
func (c *Console) open(serve serve) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "no-store")
		w.Header().Set("X-Content-Type-Options", "nosniff")
		w.Header().Set("Referrer-Policy", "same-origin") // with no-referrer a form's Origin is null
		v := &request{Request: r, w: w, console: c}
		if err := serve(v); err != nil {
			_ = v.refused(err).show("problem.html", nil) // it has no data that could fail it
		}
	}
}

func (v *request) refused(problem error) *request {
	v.problem = problem
	return v
}

func (v *request) readForm(limit int64) error {
	if v.Method == http.MethodGet || v.Method == http.MethodHead {
		return nil
	}
	control := http.NewResponseController(v.w)
	_ = control.SetReadDeadline(time.Now().Add(formTimeout)) // ParseForm reports a dead connection
	defer control.SetReadDeadline(time.Time{})
	v.Body = http.MaxBytesReader(v.w, v.Body, limit)
	if v.ParseForm() != nil {
		return fault.New(fault.InvalidArgument,
			"The form did not arrive whole, or is over %s.", humanize.IBytes(uint64(limit)))
	}
	return owner.CheckOrigin(v.Request)
}

func signedOut(serve serve) serve {
	return func(v *request) error {
		if err := v.readForm(maxAnonymousForm); err != nil {
			return err
		}
		return serve(v)
	}
}

func signedIn(serve serve) serve {
	return func(v *request) (err error) {
		// Query first, so that no stranger's form is read.
		if _, err := v.console.Owner.Authenticate(v.Request); errors.Is(err, owner.ErrSignedOut) {
			return v.sendToSignIn()
		}
		if err := v.readForm(v.console.Limits.Bytes); err != nil {
			return err
		}
		if v.SignIn, err = v.console.Owner.Authenticate(v.Request); err != nil {
			return err
		}
		return serve(v)
	}
}

func (v *request) sendToSignIn() error {
	if v.Method == http.MethodPost && v.URL.Path != oauth.AuthorizePath {
		return v.redirect(signInPath)
	}
	return v.redirect(signInPath + "?" + url.Values{"next": {v.URL.RequestURI()}}.Encode())
}

func (v *request) act(forms actions, show serve) error {
	action := forms[v.PostFormValue("do")]
	if action == nil {
		return errBadForm
	}
	if err := action(v); err != nil {
		return show(v.refused(err))
	}
	return nil
}

var errBadForm = fault.New(fault.InvalidArgument, "The form is damaged. Load the page again.")

// Checked reports whether the form that was sent had this value.
func (v *request) Checked(name, value string) bool { return slices.Contains(v.PostForm[name], value) }

// Submitted is what a refused form had in a field, or else stored.
func (v *request) Submitted(name, stored string) string {
	if v.PostForm.Has(name) {
		return v.PostForm.Get(name)
	}
	return stored
}

// Was is what a field held when its form was opened, which the form carries along as "was.NAME". A save
// compares with that and not with stored, so that it undoes nothing that was changed elsewhere meanwhile.
func (v *request) Was(name, stored string) string {
	return plainLines(v.Submitted("was."+name, stored))
}

// Query is a parameter of the query.
func (v *request) Query(name string) string { return v.URL.Query().Get(name) }

func (v *request) isFragment() bool { return v.Header.Get(fragmentHeader) != "" }

func (v *request) redirect(to string) error {
	v.w.Header().Set("Location", to)
	v.w.WriteHeader(http.StatusSeeOther)
	return nil
}

// done ends a form that has worked, unless err says otherwise. The notice stays
// here, so that no link can put words on a page.
func (v *request) done(err error, to, notice string) error {
	if err != nil {
		return err
	}
	if !v.isFragment() {
		v.console.notices.Add(v.SignIn.ID, notice)
	}
	return v.redirect(to)
}

// again is done for a form that stays on its page.
func (v *request) again(err error, notice string) error {
	return v.done(err, v.URL.RequestURI(), notice)
}
