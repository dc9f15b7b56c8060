package console

import (
	"bytes"
	"image/png"

	"github.com/pquerna/otp"
)

func showAccount(r *request) error { return r.show("account.html", r.admin.Owner()) }

func changePassword(r *request) error {
	password, err := r.newPassword()
	if err == nil {
		err = r.console.Owner.ChangePassword(r.w, r.Request, r.SignIn, r.PostFormValue("password"), password)
	}
	return r.reload(err, "Your password is changed, and every other browser is signed out.")
}

func endSignIn(r *request) error {
	return r.reload(r.admin.EndSignIn(r.PostFormValue("id")), "That browser is signed out.")
}

func showSecondFactor(r *request) error {
	key, err := r.console.Owner.NewSecondFactor()
	if r.PostForm.Has("key") { // the app already has that one
		key, err = otp.NewKeyFromURL(r.PostFormValue("key"))
	}
	if err != nil {
		return errBadForm
	}
	const pixels = 400
	var picture bytes.Buffer
	code, err := key.Image(pixels, pixels)
	if err == nil {
		err = png.Encode(&picture, code)
	}
	if err != nil {
		return err
	}
	return r.show("secondfactor.html", map[string]any{"Key": key, "Picture": dataURL("image/png", picture.Bytes())})
}

func enableSecondFactor(r *request) error {
	key, err := otp.NewKeyFromURL(r.PostFormValue("key"))
	if err != nil {
		return errBadForm
	}
	err = r.console.Owner.EnableSecondFactor(r.Context(), r.SignIn, r.PostFormValue("password"), key.Secret(),
		r.PostFormValue("code"))
	return r.finish(err, accountPath, "The second factor is on.")
}

func disableSecondFactor(r *request) error {
	return r.reload(r.console.Owner.DisableSecondFactor(r.Context(), r.SignIn, r.PostFormValue("password")),
		"The second factor is off.")
}
